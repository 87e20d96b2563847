"""Runs: their settings, their folders, and training and playing them."""
