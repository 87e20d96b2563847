"""Gymnasium and PettingZoo environments as worlds."""
