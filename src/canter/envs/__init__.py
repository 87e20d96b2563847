"""Vector environments, their wrappers, and what canter knows about spaces."""
