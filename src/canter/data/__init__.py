"""Buffers and the collection loop."""
