"""Behaviour cloning: one loss and one descent, for `pretrain`, for the `BehavioralCloning` callback and for brains."""
