"""Tiny environments for testing algorithms."""
