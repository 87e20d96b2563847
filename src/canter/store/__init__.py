"""Safe, atomic, versioned files."""
