"""The training loop, model base classes, callbacks and evaluation."""
