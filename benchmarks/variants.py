"""How close the `cleanrl` and `tianshou` presets come to the real implementations, and how far one option moves them.

    python -m benchmarks.variants [--cleanrl CHECKOUT/cleanrl] [--tianshou CHECKOUT]

Both learn from the same weights, actions and minibatch order. A gap is the distance between their weights afterwards,
as a share of the distance that the peer's have moved. Without a checkout, the installed release is used.
"""

import argparse
import sys
import warnings
from pathlib import Path

from canter.ppo.variants import FAMILIES, preset
from tests import oracles
from tests.ppo.variant_peers import learned_by_cleanrl, learned_by_tianshou, lesson

TIGHT = 0.002
"""A clip range that so few steps reach."""
SIZES = {
    ("cleanrl", "atari"): {"n_steps": 8},
    ("cleanrl", "mujoco"): {"n_steps": 64},
    ("tianshou", "atari"): {"n_steps": 7, "batch_size": 4},
    ("tianshou", "mujoco"): {"n_steps": 19, "batch_size": 8, "clip_range": TIGHT},
}
CONTROLS = {
    "cleanrl": ("value_loss_scale", "value_clip", "truncation", "schedule_timing"),
    "tianshou": (
        *("value_clip", "bootstrap_obs", "normalize_advantage", "recompute_advantage", "return_scaling", "adam_eps"),
        "schedule_timing",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cleanrl", type=Path, help="the folder that holds ppo_atari.py")
    parser.add_argument("--tianshou", type=Path, help="the folder that holds the package")
    arguments = parser.parse_args()
    if arguments.tianshou:
        sys.path.insert(0, str(arguments.tianshou))
    warnings.simplefilter("ignore")
    folder = arguments.cleanrl or oracles.cleanrl_scripts()
    peers = {"cleanrl": lambda taught: learned_by_cleanrl(taught, folder), "tianshou": learned_by_tianshou}
    print(f"CleanRL in {folder}, Tianshou {oracles.tianshou().__version__}")
    for variant, peer in peers.items():
        for family in FAMILIES:
            sizes, usual, own = SIZES[variant, family], preset("sb3", family), preset(variant, family)
            cases = {backend: {"backend": backend} for backend in ("replay", "eager")}
            for name in [name for name in CONTROLS[variant] if usual[name] != own[name]]:
                cases[f"eager, with {name}={usual[name]!r}"] = {"backend": "eager", name: usual[name]}
            for label, options in cases.items():
                taught = lesson(variant, family, 5 * sizes["n_steps"], **sizes, **options)
                learned = peer(taught, **{"eps_clip": TIGHT} if "clip_range" in sizes else {})
                print(f"{variant:9}{family:8}{taught.gap_to(learned):9.1e}  {label}", flush=True)


if __name__ == "__main__":
    main()
