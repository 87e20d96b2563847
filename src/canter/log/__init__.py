"""The logger, its output formats, and plots."""
