"""The files that each release of Stable-Baselines3 wrote (see peer_files/make.py), and what it made of them."""

import functools
import io
import json
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import canter
from canter.common.torch_layers import BaseFeaturesExtractor

FOLDER = Path(__file__).parent / "peer_files"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))


class Squares(BaseFeaturesExtractor):
    def __init__(self, observation_space, width=4):
        super().__init__(observation_space, width)
        self.layer = torch.nn.Linear(observation_space.shape[0], width)

    def forward(self, observations):
        return self.layer(observations) ** 2


class Random(gym.Env):
    def __init__(self, model):
        self.observation_space, self.action_space, self.steps = model.observation_space, model.action_space, 0
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sin(self.steps)), self.steps % 5 == 0, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def action_masks(self):
        return np.ones(3, bool)


@functools.cache
def _bundle(release):
    with tarfile.open(FOLDER / f"{release}.tar.xz") as bundle:
        return {member.name: bundle.extractfile(member).read() for member in bundle}


def file(release, name):
    return io.BytesIO(_bundle(release)[name])


@functools.cache
def expected(release):
    return json.loads(_bundle(release)["expected.json"])


def load(release, name, **options):
    options = {"custom_objects": {"features_extractor_class": Squares}, "backend": "eager"} | options
    return getattr(canter, expected(release)[name]["algorithm"]).load(file(release, f"{name}.zip"), **options)


def arrays(value):
    return {key: arrays(part) for key, part in value.items()} if isinstance(value, dict) else np.array(value)


def actions_of(model, case):
    """For a recurrent model those of a second step, which depend on its memory."""
    observations = arrays(case["observations"])
    actions, state = model.predict(observations, deterministic=True)
    return actions if state is None else model.predict(observations, state, np.zeros(6, bool), deterministic=True)[0]
