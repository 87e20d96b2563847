"""Decides whether the Python that ran during a recording may be skipped, and notices when that stops being true.

The argument has three steps. Everything that the code can read is guarded (`inspector`, from what `bytecode` finds).
So while the guards hold, the code would do exactly what it did when recorded. And if the guards still held after it
ran, what it did included no change to Python state.
"""
