"""Agents, brains and curricula, in Python and with Unity (docs/academy.md)."""
