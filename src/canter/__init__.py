"""Reinforcement learning with the Stable-Baselines3 API, replayed as machine code."""
