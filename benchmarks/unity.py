"""canter beside the real ML-Agents 1.1.0, on the stand-in player. PYTHON is the interpreter that has `mlagents`.

python benchmarks/unity.py protocol PYTHON            both step one scripted scene: do they see and send the same?
python benchmarks/unity.py onnx PYTHON                both train on it briefly: do their files have the same form?
python benchmarks/unity.py race PYTHON [--seeds N]    how soon does each reach the real trainer's score?
python benchmarks/unity.py exchange                   what one exchange costs canter
"""

import argparse
import json
import math
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import unity_reference as reference

from canter.academy.records import Actions
from canter.academy.samplers import Gaussian, MultiRangeUniform, Uniform
from canter.academy.unity import RawBytesChannel, UnityWorld

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.stand_in import make_build

RACE = """
behaviors:
  Balance:
    trainer_type: ppo
    hyperparameters: {batch_size: 64, buffer_size: 4000, learning_rate: 3.0e-4, beta: 0.001, lambd: 0.99}
    network_settings: {normalize: true, hidden_units: 128, num_layers: 2}
    time_horizon: 1000
    summary_freq: 4000
    max_steps: %d
"""
TOUR = """
default_settings:
  trainer_type: ppo
  hyperparameters: {batch_size: 16, buffer_size: 32, learning_rate: 0.02}
  network_settings: {hidden_units: 16, vis_encode_type: fully_connected, memory: {sequence_length: 4, memory_size: 8}}
  time_horizon: 8
  max_steps: 100
"""
_ANALYTICS = "b664a4a9-d86f-5a5f-95cb-e8353a7e8356"
_SUMMARY = re.compile(r"Step: (\d+)\..*Mean Reward: (-?\d+\.\d+)")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def our_tour(build: Path, port: int, folder: Path) -> dict[str, Any]:
    echo = RawBytesChannel(reference.ECHO)
    echo.send_raw_data(b"canter")
    parameters = {"g": -9.81, "u": Uniform(0.5, 2, 5), "n": Gaussian(3, 0.25, 6)}
    parameters["m"] = MultiRangeUniform(((0, 1), (4, 6)), 7)
    settings = {"base_port": port, "seed": reference.TOUR_SEED, "no_graphics": True, "env_args": ["a b"]}
    seen: dict[str, Any] = {}
    with UnityWorld(build, log_folder=folder, side_channels=[echo], **settings, **reference.ENGINE) as world:
        world.float_properties.set_property("wind", 1.5)
        world.set_parameters(parameters)
        actions: dict[str, Actions] = {}
        for step in range(reference.TOUR_STEPS):
            records, actions = world.reset() if step in (0, reference.RESET_AT) else world.step(actions), {}
            for brain, (asking, ended, _) in records.items():
                spec = world.specs[brain]
                sensors = [[each.name, list(each.shape), int(each.is_goal)] for each in spec.observations]
                seen[f"spec {brain}"] = [sensors, spec.continuous, list(spec.branches)]
                masks = np.ones((len(asking.ids), sum(spec.branches)), bool) if asking.masks is None else asking.masks
                seen |= _rows(f"{step} {brain} asks", asking, {"allowed": masks})
                seen |= _rows(f"{step} {brain} ends", ended, {"cut": ended.truncated})
                chosen = reference.tour_actions(step, asking.ids, masks, spec.continuous, spec.branches)
                actions[brain] = Actions(*chosen)
        kinds = ["mean", "latest", "sum", "histogram"]
        seen["stats"] = [[key, value, kinds.index(how)] for key, value, how in world.take_stats()]
        seen["properties"] = world.float_properties.get_property_dict_copy()
    return seen | {"echo": [each.decode() for each in echo.get_and_clear_received_messages()]}


def _rows(label: str, rows: Any, extra: dict[str, np.ndarray]) -> dict[str, Any]:
    optional = {"team": rows.teams, "group": rows.groups, "group_reward": rows.group_rewards}
    columns = {name: np.zeros(len(rows.ids)) if column is None else column for name, column in optional.items()}
    for index, values in enumerate(rows.observations):
        columns[f"sensor {index}"] = values / 255 if values.dtype == np.uint8 else values
    columns |= {"reward": rows.rewards, **extra}
    return {
        f"{label} {agent}": {name: column[row].tolist() for name, column in columns.items()}
        for row, agent in enumerate(rows.ids)
    }


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_agree(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return abs(ours - theirs) < 2e-7  # the mean of three planes is rounded in another order
    return ours == theirs


def _diary(folder: Path) -> list[Any]:
    """All that the player was told. The order of side channels carries no meaning, and canter sends no analytics."""
    entries = [json.loads(line) for line in (folder / "Player-0.log").read_text().splitlines()]
    heard = [entry for entry in entries if entry[0] == "heard" and entry[1][0] != _ANALYTICS]
    heard.sort(key=lambda entry: entry[1][0])
    return [*heard, *(entry for entry in entries if entry[0] not in ("heard", "pid", "end"))]


def protocol(python: str, folder: Path) -> bool:
    build, port = make_build(folder, "tour"), free_port()
    subprocess.run([python, reference.__file__, "tour", build, str(port), folder], check=True)
    theirs = json.loads((folder / "seen.json").read_text()) | dict(enumerate(_diary(folder)))
    ours = our_tour(build, port, folder) | dict(enumerate(_diary(folder)))
    different = [key for key in {**theirs, **ours} if not _agree(ours.get(key), theirs.get(key))]
    for key in different[:10]:
        print(f"{key}:\n  canter    {ours.get(key)}\n  ML-Agents {theirs.get(key)}")
    rows, told = sum(" asks " in str(key) or " ends " in str(key) for key in theirs), len(_diary(folder))
    print(f"{rows} agent rows received, {told} things told to the player: {len(different)} differences")
    return not different


class Run(NamedTuple):
    """:param summaries: seconds since the launch, steps and mean reward."""

    summaries: list[tuple[float, int, float]]
    seconds: float
    folder: Path

    def first_at(self, score: float) -> tuple[float, float]:
        return next(((seconds, steps) for seconds, steps, mean in self.summaries if mean >= score), (math.inf,) * 2)


def train(python: str | None, config: Path, build: Path, seed: int, cache: Path) -> Run:
    """With the real trainer under `python`, or else with canter."""
    name = f"{'real' if python else 'canter'}-{build.stem}-{seed}"
    command = [python, reference.__file__] if python else [sys.executable, "-m", "canter"]
    command += ["learn", str(config), f"--env={build}", f"--run-id={name}", f"--seed={seed}", "--no-graphics"]
    command += [f"--base-port={free_port()}", f"--results-dir={config.parent}"]
    env = {**os.environ, "PYTHONUNBUFFERED": "1", "CANTER_CACHE_DIR": str(cache)}
    start, summaries, lines = time.perf_counter(), [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        for line in process.stdout or ():
            lines.append(line)
            if found := _SUMMARY.search(line):
                summaries.append((time.perf_counter() - start, int(found[1]), float(found[2])))
    if process.returncode:
        sys.exit(f"{name} failed:\n{''.join(lines[-30:])}")
    return Run(summaries, time.perf_counter() - start, config.parent / name)


def _form(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs as declared, and the outputs as they come for 3 agents, with the values of the constants."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    inputs = {each.name: (each.type, isinstance(each.shape[0], str), each.shape[1:]) for each in session.get_inputs()}
    results = session.run(None, {name: np.ones((3, *form[2]), np.float32) for name, form in inputs.items()})
    outputs = {}
    for output, value in zip(session.get_outputs(), results):
        is_constant = output.name.endswith(("version_number", "memory_size", "output_shape"))
        outputs[output.name] = (output.type, value.shape, value.tolist() if is_constant else None)
    return inputs, outputs


def compare_files(ours: Run, theirs: Run, brain: str) -> bool:
    import onnxruntime

    from canter import PPO

    forms = [[list(part.items()) for part in _form(run.folder / f"{brain}.onnx")] for run in (ours, theirs)]
    if forms[0] != forms[1]:
        print(f"{brain}.onnx differs:\n  canter    {forms[0]}\n  ML-Agents {forms[1]}")
        return False
    model, generator = PPO.load(ours.folder / brain / "checkpoint.zip"), np.random.default_rng(0)
    sensors = getattr(model.observation_space, "spaces", [model.observation_space])
    seen = [generator.uniform(*((0, 256) if s.dtype == np.uint8 else (-1, 1)), (256, *s.shape)) for s in sensors]
    seen = [values.astype(space.dtype) for values, space in zip(seen, sensors)]
    feed = {f"obs_{i}": (each / 255 if each.dtype == np.uint8 else each).astype("f") for i, each in enumerate(seen)}
    for name, (_, _, shape) in forms[0][0][len(seen) :]:
        feed[name] = np.full((256, *shape), name == "action_masks", np.float32)
    names = [name for name, _ in forms[0][1] if name.startswith("deterministic_")]
    acted = onnxruntime.InferenceSession(ours.folder / f"{brain}.onnx").run(names, feed)
    chosen, _ = model.predict(tuple(seen) if len(seen) > 1 else seen[0], deterministic=True)
    gap = max(np.abs(a - b).max() for a, b in zip(acted, chosen if len(names) > 1 else [chosen], strict=True))
    print(
        f"{brain}.onnx has the same {len(forms[0][0])} inputs and {len(forms[0][1])} outputs, with the same constants. "
        f"On 256 observations its actions are within {gap:.1e} of the policy's."
    )
    return gap < 1e-5


def onnx_forms(python: str, folder: Path) -> bool:
    (config := folder / "tour.yaml").write_text(TOUR)
    ours, theirs = (train(each, config, make_build(folder, "tour"), 0, folder / "cache") for each in (None, python))
    verdicts = [compare_files(ours, theirs, brain) for brain in ("Runner", "Late Watcher")]
    return all(verdicts)


def race(python: str, folder: Path, seeds: int, steps: int, is_warm: bool) -> bool:
    (config := folder / "balance.yaml").write_text(RACE % steps)
    build = make_build(folder, "balance")
    real, ours = [], []
    for seed in range(seeds):
        cache = folder / ("cache" if is_warm else f"cache-{seed}")
        for label, runs, interpreter in (("mlagents-learn", real, python), ("canter learn", ours, None)):
            runs.append(run := train(interpreter, config, build, seed, cache))
            curve = " ".join(f"{mean:.0f}" for _, _, mean in run.summaries)
            print(f"{label:15} seed {seed}  {run.seconds:5.1f} s in all  rewards {curve}", flush=True)
    score = statistics.median(statistics.mean(mean for _, _, mean in run.summaries[-3:]) for run in real)
    print(f"\nmlagents-learn ends at {score:.1f} (median, of its last 3 summaries). From launch to the first as good:")
    medians = []
    for label, runs in (("mlagents-learn", real), ("canter learn", ours)):
        times, counts = zip(*(run.first_at(score) for run in runs))
        medians.append(statistics.median(times))
        each = ", ".join(f"{seconds:.1f}" for seconds in times)
        print(f"{label:15} median {medians[-1]:5.1f} s and {statistics.median(counts):,.0f} steps  ({each})")
    print(f"canter is {medians[0] / medians[1]:.2f} times sooner. The bar is 3.")
    return compare_files(ours[0], real[0], "Balance") and medians[0] >= 3 * medians[1]


def exchange(folder: Path, count: int = 1000) -> bool:
    for agents in (1, 12, 300):
        with UnityWorld(make_build(folder, "balance", agents=agents), base_port=0) as world:
            records = world.reset(seed=0)
            start = time.perf_counter(), time.process_time(), time.thread_time()
            for _ in range(count):
                records = world.step({"Balance": Actions(np.zeros((len(records["Balance"].decisions.ids), 2), "f"))})
            end = time.perf_counter(), time.process_time(), time.thread_time()
        wall, ours, main = (1e6 * (after - before) / count for before, after in zip(start, end))
        print(
            f"{agents:4} agents  {wall:5.0f} us with the player  {main:4.0f} us in canter  {ours - main:4.0f} in gRPC"
        )
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["protocol", "onnx", "race", "exchange"])
    parser.add_argument("python", nargs="?")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=56_000)
    parser.add_argument("--warm", action="store_true", help="keep canter's compiled code from one seed to the next")
    options = parser.parse_args()
    if options.what != "exchange" and not options.python:
        parser.error("name the Python 3.10 that has mlagents")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as name:
        if options.what == "race":
            has_passed = race(options.python, Path(name), options.seeds, options.steps, options.warm)
        elif options.what == "exchange":
            has_passed = exchange(Path(name))
        else:
            has_passed = (protocol if options.what == "protocol" else onnx_forms)(options.python, Path(name))
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
