"""What matches Stable-Baselines 2."""
