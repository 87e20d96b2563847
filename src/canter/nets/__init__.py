"""Policies, and the layers and action distributions that they are made of."""
