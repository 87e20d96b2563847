"""Running many jobs: in turn, in local processes, or on a Ray cluster."""
