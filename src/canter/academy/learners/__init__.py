"""Each algorithm as the trainer of one brain."""
