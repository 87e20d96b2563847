import gc
import os
import re
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import buffers as peer

from canter import DQN, PPO
from canter.common.buffers import ReplayBuffer
from canter.common.vec_env import DummyVecEnv
from canter.data import memory
from canter.data.rollout import RolloutBuffer
from tests.data.naive import ACTIONS, fill, image, steps

GB = 10**9
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="depends on how Linux hands out memory")


class Wide(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (1000,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1000), {}

    def step(self, action):
        return np.ones(1000), 0.0, False, False, {}


def machine_memory():
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@on_linux
def test_a_buffer_beyond_this_machine_is_reported_at_the_users_line_and_still_serves_a_short_run():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this machine reserves no more than it has")
    size = 3 * machine_memory() // 8000
    needed = rf"takes {size * 16020 / GB:.2f} GB when full, and [\d.]+ GB are available"
    options = "Lower buffer_size, or pass optimize_memory_usage=True.*float32 in place of float64"
    with pytest.warns(UserWarning, match=f"{needed}. {options}") as caught:
        model = DQN("MlpPolicy", Wide(), buffer_size=size, learning_starts=100)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.learn(4).replay_buffer.sample(3).next_observations.all()


@pytest.fixture
def little_address_space():
    import resource

    gc.collect()  # or an earlier test's buffer may make room in the middle of this one
    limits = resource.getrlimit(resource.RLIMIT_AS)
    taken = int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (taken + GB // 2, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@on_linux
def test_where_the_memory_is_refused_the_error_has_the_size_and_the_options(little_address_space):
    message = r"takes 5\.65 GB when full, and 0\.[45]\d GB are available.*'frame_stack': n"
    with pytest.warns(UserWarning, match=message), pytest.raises(MemoryError, match=message):
        ReplayBuffer(100_000, image(4, 84, 84), ACTIONS)
    with pytest.raises(MemoryError, match=r"rollout buffer: .*2\.63 GiB.*Lower n_steps"):
        RolloutBuffer(100_000, image(4, 84, 84), ACTIONS)


@on_linux
def test_a_rollout_counts_the_copy_that_an_update_makes():
    n_steps = memory.available_memory() * 2 // 3 // 16_000
    with pytest.warns(UserWarning, match="rollout buffer: it takes .* GB during an update.*Lower n_steps or the"):
        PPO("MlpPolicy", DummyVecEnv([Wide, Wide]), n_steps=n_steps, batch_size=2)


class WithEmbeddings(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.embeddings = {"last": np.zeros((self.buffer_size, 2000))}


@pytest.mark.parametrize(
    ("cls", "size"), [(WithEmbeddings, 10_000), (WithEmbeddings, 20_000), (peer.ReplayBuffer, 20_000)]
)
def test_other_classes_arrays_count_and_are_reported_once(monkeypatch, cls, size):
    monkeypatch.setattr(memory, "available_memory", lambda: GB // 5)
    with pytest.warns(UserWarning, match=r"takes 0\.32 GB when full") as caught:
        DQN("MlpPolicy", Wide(), buffer_size=size, replay_buffer_class=cls)
    assert len(caught) == 1


def test_frames_that_outgrow_their_room_are_reported_before_they_move(monkeypatch):
    buffer = ReplayBuffer(40, image(4, 8, 8), ACTIONS, frame_stack=4)
    buffer.observations.pool.items = np.zeros((50, 64), np.uint8)
    monkeypatch.setattr(memory, "_NEVER_TOO_MUCH", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 4000)
    stream = steps(buffer.observation_space, 1, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        while len(buffer.observations.pool.items) == 50:
            fill(buffer, stream, 1)
    with pytest.warns(UserWarning, match="to grow, as fewer of them repeat.*Lower buffer_size"):
        fill(buffer, stream, 10)


V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "39 36 0:35 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime - cgroup cgroup rw,memory\n"
)
GROUPS = {
    "a container": (
        V2.format("/"),
        "0::/\n",
        {"memory.max": 900, "memory.current": 700, "memory.stat": "anon 200\nactive_file 100\ninactive_file 400"},
    ),
    "a step of a job": (
        V2.format("/"),
        "0::/job/step\n",
        {"job/step/memory.max": "max", "job/memory.max": 1000, "job/memory.current": 300, "other/memory.max": 5},
    ),
    "a throttled unit": (V2.format("/"), "0::/unit\n", {"unit/memory.max": 5000, "unit/memory.high": 700}),
    "a job under version 1": (
        V1.format("/"),
        "5:cpu:/elsewhere\n4:memory:/job/step\n0::/\n",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/job/step/memory.limit_in_bytes": 1000,
            "memory/job/step/memory.usage_in_bytes": 400,
            "memory/job/step/memory.stat": "inactive_file 30\ntotal_inactive_file 100",
        },
    ),
    "a container under version 1": (
        V1.format("/docker/abc"),
        "4:memory:/docker/abc\n",
        {"memory/memory.limit_in_bytes": 700},
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_the_limit_of_any_group_above_the_process_counts_less_what_is_in_use(tmp_path, name):
    mounts, groups, files = GROUPS[name]
    files = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    files |= {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:   8 kB"}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert memory.available_memory(tmp_path) == 700
    (tmp_path / "proc/self/cgroup").unlink()
    assert memory.available_memory(tmp_path) == 8192
