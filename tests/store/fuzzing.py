"""Loads changed files in a child process. Each must load, or raise an `ArchiveError` that gives its name.

tests/store/test_fuzz.py runs a few hundred, and benchmarks/fuzz_files.py as many as you like.
"""

import collections
import contextlib
import functools
import inspect
import io
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import canter
from canter.common import save_util
from canter.common.env_util import make_vec_env
from canter.common.envs import BitFlippingEnv
from canter.common.noise import OrnsteinUhlenbeckActionNoise
from canter.common.policies import ActorCriticPolicy
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.data.replay import ReplayBuffer, load_buffer, save_buffer
from canter.her import HerReplayBuffer
from canter.store.archive import load_archive, verify_archive
from canter.store.errors import ArchiveError
from canter.training.resume import ResumeError
from tests.data import naive
from tests.store import peer_samples as peers
from tests.store.mutations import SIZES, edited, members_of, mutate, setting, zipped

NAME = "changed.bin"
MOST_BYTES, MOST_SECONDS = 450 << 20, 30
"""That one file may take. The limits let a small one have 256 MiB for its buffer and 64 MiB for its networks."""
_CEILING = 6 << 30  # of addresses, so that a fault cannot take the machine with it


class Sample(NamedTuple):
    name: str
    contents: bytes
    load: Any


class Report(NamedTuple):
    outcomes: collections.Counter
    faults: list[str]
    slowest: tuple[float, str]
    largest: tuple[int, str]


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


def named(contents):
    file = io.BytesIO(contents)
    file.name = NAME
    return file


def small(algorithm, env, policy="MlpPolicy", layers=(), **options):
    layers = {"net_arch": [4], **dict(layers)}
    return getattr(canter, algorithm)(policy, env, policy_kwargs=layers, backend="eager", seed=0, **options)


def hindsight(**options):
    env = BitFlippingEnv(3, continuous=True, max_steps=3)
    options |= dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(copy_info_dict=True))
    return small("SAC", env, "MultiInputPolicy", buffer_size=20, learning_starts=9, batch_size=4, **options)


@functools.cache
def models():
    return {type(model).__name__: model for model in _models()}


def _models():
    rollouts, steps = dict(n_steps=8, batch_size=8), dict(buffer_size=20, learning_starts=6, batch_size=4)
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    yield small("PPO", VecNormalize(make_vec_env("Pendulum-v1")), use_sde=True, n_epochs=1, **rollouts).learn(8)
    yield small("RecurrentPPO", "CartPole-v1", "MlpLstmPolicy", dict(lstm_hidden_size=3), **rollouts)
    yield small("MaskablePPO", "CartPole-v1", learning_rate=lambda progress: 1e-3 * progress, **rollouts)
    yield small("A2C", "FrozenLake-v1").learn(5)
    yield small("TRPO", "CartPole-v1", **rollouts)
    yield small("ARS", "Pendulum-v1")
    yield small("DQN", "CartPole-v1", **steps).learn(9)
    yield small("QRDQN", "CartPole-v1", layers=dict(n_quantiles=3), **steps)
    yield small("Rainbow", "CartPole-v1", **steps)
    yield small("TD3", "Pendulum-v1", action_noise=noise, **steps).learn(8)
    yield small("TQC", "Pendulum-v1", layers=dict(n_quantiles=3, n_critics=2), **steps)
    yield small("CrossQ", "Pendulum-v1", **steps)
    yield hindsight().learn(11)


def _buffers():
    for space, options in [
        (naive.VECTOR, dict(optimize_memory_usage=True, prioritized=True, n_steps=2)),
        (naive.image(4, 3, 3), dict(frame_stack=(4, 0))),
    ]:
        buffer = ReplayBuffer(12, space, naive.ACTIONS, "cpu", 2, **options)
        naive.fill(buffer, naive.steps(space, 2, 0, {(4, 3, 3): (4, 0)}), 4)
        yield buffer


def _own_samples():
    for name, model in models().items():
        yield Sample(name, written(model.save), functools.partial(type(model).load, backend="eager"))
    ppo, sac = models()["PPO"], models()["SAC"]
    yield Sample("set_parameters", written(sac.save), lambda file: hindsight().set_parameters(file))
    yield Sample("parts", written(models()["TD3"].save), save_util.load_from_zip_file)
    yield Sample("verify", written(ppo.save), verify_archive)
    yield Sample("policy", written(ppo.policy.save), ActorCriticPolicy.load)
    yield Sample("actor", written(sac.actor.save), type(sac.actor).load)
    statistics = written(ppo.env.save)
    yield Sample("statistics", statistics, functools.partial(VecNormalize.load, venv=ppo.env.venv))
    yield Sample("loose statistics", statistics, save_util.load_from_pkl)
    for number, buffer in enumerate(_buffers()):
        yield Sample(f"buffer {number}", written(functools.partial(save_buffer, buffer)), load_buffer)
    yield Sample("hindsight buffer", written(sac.save_replay_buffer), lambda file: hindsight().load_replay_buffer(file))
    every_tag = (peers.FOLDER.parent / "format_1.zip").read_bytes()
    yield Sample("values", every_tag, functools.partial(load_archive, kind="sample"))


class _Halt(BaseException):
    pass


def _learn_until(step, make, folder):
    """Ends before the first iteration from that step on, and before a run that is over is saved again."""

    def halt(self, *args, iterate=None):
        if iterate is None or step is None or self.num_timesteps >= step:
            raise _Halt
        return iterate(self, *args)

    model = make()
    with contextlib.ExitStack() as patches, contextlib.suppress(_Halt):
        stand_in = functools.partialmethod(halt, iterate=type(model)._iterate)
        patches.enter_context(mock.patch.object(type(model), "_iterate", stand_in))
        patches.enter_context(mock.patch("canter.training.resume.run.CheckpointedRun.finish", halt))
        model.learn(99, checkpoint_dir=folder, checkpoint_every=8)


def _resume(make, file):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, NAME, "parts").mkdir(parents=True)
        for name, contents in members_of(file.read()).items():
            Path(scratch, NAME, name).write_bytes(contents)
        _learn_until(None, make, Path(scratch, NAME))


def _run_samples():
    """A folder's newest checkpoint and its parts, as the members of a zip."""

    def scaled():
        return small("PPO", VecNormalize(make_vec_env("Pendulum-v1")), n_steps=8, batch_size=8, n_epochs=1)

    for name, make in [("run of PPO", scaled), ("run with hindsight", hindsight)]:
        with tempfile.TemporaryDirectory() as scratch:
            _learn_until(16, make, folder := Path(scratch))
            files = [max(folder.glob("checkpoint-*.zip")), *sorted(folder.glob("parts/*"))]
            contents = zipped({file.relative_to(folder).as_posix(): file.read_bytes() for file in files})
        yield Sample(name, contents, functools.partial(_resume, make))


def _peer_samples():
    options = {"custom_objects": {"features_extractor_class": peers.Squares}, "backend": "eager"}
    for release, names in {
        "2.9.2": "ppo ppo_custom sac_her recurrentppo ars",
        "1.0": "dqn",
        "1.6.2": "a2c td3",
    }.items():
        for name in names.split():
            load = functools.partial(getattr(canter, peers.expected(release)[name]["algorithm"]).load, **options)
            yield Sample(f"{release} {name}", peers.file(release, f"{name}.zip").read(), load)
    model = peers.load("2.9.2", "ppo")
    statistics = functools.partial(VecNormalize.load, venv=DummyVecEnv([lambda: peers.Random(model)]))
    for release, name, load in [
        ("2.9.2", "ppo_statistics.pkl", statistics),
        ("1.3.0", "dqn_dict_statistics.pkl", save_util.load_from_pkl),
        ("2.9.2", "ppo_policy.pth", ActorCriticPolicy.load),
        *[("2.9.2", f"{kind}_buffer.pkl", load_buffer) for kind in ("dqn", "dqn_dict", "dqn_steps", "sac_her")],
        ("1.3.0", "sac_her_buffer.pkl", load_buffer),
    ]:
        yield Sample(f"{release} {name}", peers.file(release, name).read(), load)


@functools.cache
def samples():
    """Each has been loaded as it is, so that a refusal is for the change."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [*_own_samples(), *_peer_samples(), *_run_samples()]
        for sample in found:
            sample.load(named(sample.contents))
    return found


def changed(seed, number):
    """A case goes by these two alone, so that one can be run again."""
    sample = samples()[number % len(samples())]
    rng = random.Random(f"{seed} {number}")
    if sample.name.startswith("run "):
        files = members_of(sample.contents)
        name = rng.choice([*files, *[next(iter(files))] * 2 * len(files)])
        contents = zipped(files | {name: mutate(files[name], rng)})
    else:
        contents = mutate(sample.contents, rng)
    return Sample(f"{sample.name}, seed {seed}, case {number}", contents, sample.load)


@functools.cache
def enlargements():
    """Each attribute of each model, and each argument of its policy and buffer, with each of some large numbers."""
    found = []
    for sample in (sample for sample in samples() if sample.name in models()):
        model = models()[sample.name]
        places = [name for name, value in vars(model).items() if isinstance(value, int | float | None)]
        for part in ("policy", "replay_buffer", "rollout_buffer"):
            bases = type(getattr(model, part)).__mro__ if f"{part}_kwargs" in vars(model) else ()
            names = {name for base in bases for name in inspect.signature(base.__init__).parameters}
            places += [f"{part}_kwargs.{name}" for name in sorted(names)]
        found += [(sample, {place: size}) for place in places for size in SIZES[:4]]
        kinds = {"$": "space.multi_binary"}, {"$": "space.discrete", "start": 0, "dtype": "int64"}
        for place, kind, size in itertools.product(("observation_space", "action_space"), kinds, SIZES[:4]):
            found.append((sample, {place: kind | {"n": size}}))
    return found


def enlarged(number):
    sample, change = enlargements()[number]
    return Sample(f"{sample.name} with {change}", edited(sample.contents, setting(change)), sample.load)


def _peak_bytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _outcome(case):
    try:
        case.load(named(case.contents))
    except (ArchiveError, ResumeError, FileNotFoundError) as error:
        if NAME not in str(error):
            return f"no name in {error!r}"
        return "past a limit" if "limit" in str(error) else "refused"
    except Exception:
        return traceback.format_exc(-4)
    return "loaded"


def _serve(make, numbers, pipe):
    import resource

    warnings.simplefilter("ignore")
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    with contextlib.suppress(OSError), open("/proc/self/statm") as sizes:
        ceiling = int(sizes.read().split()[0]) * resource.getpagesize() + _CEILING
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))
    before = _peak_bytes()
    for number in numbers:
        case, start = make(number), time.process_time()
        pipe.send((_outcome(case), time.process_time() - start, _peak_bytes() - before, case.name))


def run(make, count, seconds=float("inf")):
    """Tries `make(0)` to `make(count - 1)`, each a `Sample`. After a crash, hang or swelling, a new child goes on."""
    outcomes, faults, slowest, largest = collections.Counter(), [], (0.0, ""), (0, "")
    samples()
    number, context, end = 0, multiprocessing.get_context("fork"), time.monotonic() + seconds
    while number < count and time.monotonic() < end:
        reader, writer = context.Pipe(False)
        child = context.Process(target=_serve, args=(make, range(number, count), writer), daemon=True)
        child.start()
        writer.close()
        try:
            for _ in range(min(count - number, 2000)):  # what the allocator keeps must not add up to a fault
                number += 1
                if not reader.poll(MOST_SECONDS):
                    faults.append(f"{make(number - 1).name}: it hangs")
                    break
                outcome, spent, peak, name = reader.recv()
                slowest, largest = max(slowest, (spent, name)), max(largest, (peak, name), key=lambda pair: pair[0])
                if outcome in ("loaded", "refused", "past a limit"):
                    outcomes[outcome] += 1
                else:
                    faults.append(f"{name}: {outcome}")
                if peak > MOST_BYTES:
                    faults.append(f"{name}: it took {peak >> 20} MiB")
                if peak > MOST_BYTES or time.monotonic() > end:
                    break
        except EOFError:
            child.join()
            faults.append(f"{make(number - 1).name}: the process ended with {child.exitcode}")
        finally:
            child.kill()
            child.join()
            reader.close()
    return Report(outcomes, faults, slowest, largest)
