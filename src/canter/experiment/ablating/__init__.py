"""Changing one option at a time between two variants (docs/ablation.md). `canter.experiment` exports `ablate`."""
