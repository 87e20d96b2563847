"""Builds the model of every tuned entry, on the latest version of its environment, and takes a step with it.

    python benchmarks/tuned.py [FAMILY...]

It fails if one cannot be built. Fetch needs gymnasium-robotics.
"""

import contextlib
import sys

from canter.experiment import tuned
from canter.experiment.environments import without_version
from canter.experiment.errors import RunError
from canter.experiment.training import make_model, resolve_settings


def main(families: list[str]) -> int:
    built = failed = 0
    for family in families:
        for name, entries in tuned.family(family).items():
            for algorithm, entry in entries.items():
                env = "ALE/Pong-v5" if name == "atari" else without_version(name)
                try:
                    settings = resolve_settings(algorithm, env, None, {"backend": "eager"})
                except RunError as error:
                    print(f"{algorithm} on {env}: {error}")
                    failed += 1
                    continue
                assert settings.steps == entry["steps"], (algorithm, name, settings.source)
                model = make_model(settings)
                with contextlib.closing(model.env):
                    model.env.step(model.predict(model.env.reset())[0])
                built += 1
    print(f"{built} entries built, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(tuned.FAMILIES)))
