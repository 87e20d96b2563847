"""Record one PyTorch step and replay it as machine code."""
