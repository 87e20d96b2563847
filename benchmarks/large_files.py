"""Checks that a model over 2 GB and a replay buffer over 4 GB go through both formats unchanged, and times that.

    python benchmarks/large_files.py [model] [buffer]

It needs Stable-Baselines3, about 10 GB of memory and 9 GB in the temporary folder.
"""

import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common import buffers, save_util

import canter
from canter import foreign
from canter.data.replay import load_buffer, save_buffer


def timed(what: str, path: Path, action: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = action()
    print(f"{what:32}{path.stat().st_size / 1e9:6.2f} GB{time.perf_counter() - start:7.1f} s", flush=True)
    return result


def checksum(arrays: Iterable[np.ndarray]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]


def round_trip(
    folder: Path, make: Callable[[], Any], arrays: Callable[[Any], Iterable[np.ndarray]], **steps: tuple[Any, Any]
) -> None:
    """Each step is a way to save and a way to load. Only one copy is in memory at a time."""
    value, path = make(), folder / "large.bin"
    wanted = checksum(arrays(value))
    for name, (save, load) in steps.items():
        writer, reader = name.split("_to_")
        timed(f"{writer} writes", path, lambda: save(value, path))  # noqa: B023
        value = None
        value = timed(f"{reader} reads", path, lambda: load(path))  # noqa: B023
        if checksum(arrays(value)) != wanted:
            sys.exit(f"What {writer} wrote came back changed in {reader}.")


def model(folder: Path) -> None:
    """One tensor alone passes 2 GiB."""
    options = {"net_arch": {"pi": [24_000, 24_000], "vf": [4]}, "ortho_init": False}
    round_trip(
        folder,
        lambda: sb3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=options, device="cpu"),
        lambda agent: (tensor.numpy() for tensor in agent.policy.state_dict().values()),
        sb3_to_canter=(sb3.PPO.save, lambda path: canter.PPO.load(path, device="cpu")),
        canter_to_canter=(canter.PPO.save, lambda path: canter.PPO.load(path, device="cpu")),
        canter_to_sb3=(foreign.write_model, lambda path: sb3.PPO.load(path, device="cpu")),
    )


def buffer(folder: Path) -> None:
    """Its one array of observations passes 4 GiB, until the last step stores each twice."""

    def make() -> Any:
        space = spaces.Box(0, 255, (43_500,), np.uint8)
        made = buffers.ReplayBuffer(100_000, space, spaces.Discrete(2), "cpu", 1, True, False)
        made.observations[:, 0, :] = np.random.default_rng(0).integers(256, size=43_500, dtype=np.uint8)
        made.observations[:, 0, :4] = np.arange(100_000, dtype=np.int32).view(np.uint8).reshape(-1, 4)
        made.pos = 99_999
        return made

    round_trip(
        folder,
        make,
        lambda stored: [stored.observations[:50_000], stored.observations[50_000:]],
        sb3_to_canter=(lambda stored, path: save_util.save_to_pkl(path, stored), load_buffer),
        canter_to_canter=(save_buffer, load_buffer),
        canter_to_sb3=(foreign.write_buffer, save_util.load_from_pkl),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for check in (model, buffer):
            if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
                print(check.__name__)
                check(Path(scratch))
