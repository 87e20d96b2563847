"""Checks `.demo` files against the real ML-Agents, both ways.

python benchmarks/demo_files.py PYTHON FOLDER

PYTHON is an interpreter that has mlagents 1.1.0. FOLDER holds the public files that docs/demonstrations.md lists.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

from canter import academy
from canter.academy.examples.grid_world import GridWorld
from canter.demonstrations import DemonstrationError, Demonstrations, Episode, read_demo
from canter.demonstrations.fitting import brain_actions, spec_of

PUBLIC = ("ExpertBasic", "Expert3DBall", "testdcvis", "test")
SEEDS = range(5)


def mixed(seed: int) -> Demonstrations:
    """Four channels, a list of entities, and both kinds of action, with masks."""
    rng, episodes = np.random.default_rng(seed), []
    for steps in rng.integers(1, 20, 4):
        seen = rng.integers(0, 256, (steps + 1, 4, 20, 24)), rng.normal(size=(steps + 1, 5, 3))
        done = rng.uniform(-1, 1, (steps, 2)), rng.integers(0, [2, 200], (steps, 2))
        masks = np.tile(np.arange(203) != 2, (steps, 1))
        episodes.append(Episode(seen, done, rng.normal(size=steps), bool(rng.integers(2)), masks))
    sensors = spaces.Tuple([spaces.Box(0, 255, (4, 20, 24), np.uint8), spaces.Box(-np.inf, np.inf, (5, 3))])
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 200])])
    return Demonstrations(sensors, actions, episodes, layout="brain")


def ours(seed: int) -> dict[str, Demonstrations]:
    return {
        f"CartPole-{seed}": academy.record("random", "CartPole-v1", 5, seed=seed),
        f"Pendulum-{seed}": academy.record("random", "Pendulum-v1", 2, seed=seed),
        f"GridWorld-{seed}": academy.record("random", GridWorld(2), 3, seed=seed),
        f"mixed-{seed}": mixed(seed),
    }


def columns(demos: Demonstrations) -> dict[str, np.ndarray]:
    """As ML-Agents holds them. A recording that merely stops is not done there."""
    demos = demos.fitted_to_brain()
    steps = demos.transitions()
    actions = brain_actions(spec_of(demos.observation_space, demos.action_space), steps.actions)
    found = {"rewards": steps.rewards, "done": steps.terminations | steps.truncations}
    found |= {name: values for name in ("continuous", "discrete") if (values := getattr(actions, name)) is not None}
    sensors = steps.observations if isinstance(steps.observations, tuple) else (steps.observations,)
    for index, values in enumerate(sensors):
        found[f"obs_{index}"] = values / np.float32(255) if values.dtype == np.uint8 else values
    return found


def differences(expected: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> list[str]:
    return [key for key in expected.keys() | theirs.keys() if not np.array_equal(expected.get(key), theirs.get(key))]


def check_public(path: Path, theirs: dict[str, np.ndarray] | None) -> tuple[bool, str]:
    """Told to pair records as ML-Agents does, canter must get its transitions, less those that leave an ending."""
    demos = read_demo(path)
    report = f"{demos.n_episodes} episodes, {demos.n_steps} steps. {demos.notes[0]}"
    if theirs is None:
        return True, report
    expected = columns(read_demo(path, alignment="same"))
    if len(theirs["done"]) != len(expected["done"]):
        kept = ~np.concatenate([[False], theirs["done"][:-1]])
        theirs = {key: values[kept] for key, values in theirs.items()}
    expected["done"][-1] = theirs["done"][-1]
    for key, values in theirs.items():
        if values.ndim == 4 and values.shape != expected[key].shape:
            theirs[key] = values.transpose(0, 3, 1, 2)
    faults = differences(expected, theirs)
    return not faults, f"{report} Against ML-Agents: {faults or 'equal'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    public = sorted({*arguments.folder.glob("*.demo"), *(arguments.folder / f"{name}.demo" for name in PUBLIC)})
    written = {name: demos for seed in SEEDS for name, demos in ours(seed).items()}
    misses = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, demos in written.items():
            demos.save(Path(scratch, f"{name}.demo"))
        files = [*public, *Path(scratch).glob("*.demo")]
        subprocess.run([arguments.python, Path(__file__).with_name("demo_reference.py"), scratch, *files], check=True)
        read = {file.stem: dict(np.load(file)) for file in Path(scratch).glob("*.npz")}
    for name, demos in written.items():
        faults = differences(columns(demos), read.get(name, {}))
        misses += bool(faults)
        print(f"{name}: {demos.n_steps} transitions, as ML-Agents reads them: {faults or 'equal'}")
    for path in public:
        try:
            is_right, report = check_public(path, read.get(path.stem))
        except DemonstrationError as error:
            is_right, report = False, str(error)
        misses += not is_right
        print(f"{path.name}: {report}")
    print(f"{misses} misses")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
