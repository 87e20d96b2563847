"""The GPU's back end: a step is recorded as on the CPU, and its operators are then captured as CUDA graphs.

recording -> program (operators, transfers) -> check. Every call that is particular to CUDA is in `driver`.
"""
