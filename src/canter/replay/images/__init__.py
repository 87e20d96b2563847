"""Convolutions: the order that their images are stored in, their lowering to products, and the kernel for those."""
