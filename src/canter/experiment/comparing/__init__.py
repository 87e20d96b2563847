"""Comparing methods over tasks and seeds (docs/compare.md). `canter.experiment` exports `compare`."""
