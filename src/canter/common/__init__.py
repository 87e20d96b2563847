"""Stable-Baselines3's import paths. These modules only re-export."""
