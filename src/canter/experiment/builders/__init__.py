"""Experiments that are put together in Python, with Tianshou's names. `canter.experiment` exports them."""
