"""The import paths of sb3-contrib's action masking."""
