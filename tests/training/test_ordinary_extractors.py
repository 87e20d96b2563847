"""The networks that people really write are replayed, and learn what they would eagerly."""

import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import torch_layers as peer_layers
from torch import nn
from torch.nn import functional as F

from canter import PPO
from canter.common.torch_layers import BaseFeaturesExtractor

ENTITIES = spaces.Box(-1, 1, (3, 4), np.float32)
MIXED = spaces.Dict(image=spaces.Box(0, 255, (1, 8, 8), np.uint8), kind=spaces.Box(0, 4, (2,), np.int64), rest=ENTITIES)


class Sampled(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.embed, self.position = nn.Linear(4, 8), nn.Parameter(torch.zeros(3, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, activation="gelu", batch_first=True)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        batch, count, _ = obs.size()
        assert count == 3, f"expected 3 entities, not {count}"
        hidden = self.encoder(self.embed(obs) + self.position[:count])
        scores = torch.einsum("bid,bjd->bij", hidden, hidden) / math.sqrt(hidden.shape[-1])
        causal = torch.triu(torch.ones(count, count, dtype=torch.bool, device=obs.device), 1)
        return (scores.masked_fill(causal, float("-inf")).softmax(-1) @ hidden).mean(dim=1).view(batch, -1)


class Recurrent(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.lstm, self.gru = nn.LSTM(4, 8, batch_first=True), nn.GRU(4, 8, batch_first=True)

    def forward(self, obs):
        outputs, _ = self.lstm(obs)
        return torch.cat([outputs[:, -1, :], self.gru(obs)[1].squeeze(0)], dim=1)


@dataclasses.dataclass(frozen=True)
class Sizes:
    depth: int = 2


class ByKey(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2 + 6 + 10 + 12)
        self.sizes, self.offset = Sizes(), np.linspace(0, 1, 12, dtype=np.float32)
        image = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.GroupNorm(1, 2)]
        self.parts = nn.ModuleDict({"image": nn.Sequential(*image, nn.AdaptiveAvgPool2d(1), nn.Flatten())})
        self.embedding = nn.Embedding(5, 3)
        for index in range(self.sizes.depth):
            setattr(self, f"block{index}", nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12), nn.SiLU()))

    @staticmethod
    def squash(x):
        return torch.sign(x) * torch.log1p(x.abs())

    def forward(self, observations):
        encoded = [part(observations[key]) for key, part in self.parts.items()]
        kinds = observations["kind"].long()
        encoded += [self.embedding(kinds).flatten(1), F.one_hot(kinds, num_classes=5).flatten(1).float()]
        rest = observations["rest"].reshape(-1, int(np.prod(self._observation_space["rest"].shape)))
        rest = self.squash(rest - torch.from_numpy(self.offset).to(rest.device)) * torch.tensor([2.0])
        for index in range(self.sizes.depth):
            rest = rest + getattr(self, f"block{index}")(rest)
        rest[:, :2] = 0.5 * rest[:, 2:4].detach()
        encoded.append(rest)
        return torch.cat(encoded, dim=1)


class OnThePeersClass(peer_layers.FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))

    @torch.no_grad()
    def scale(self, obs):
        return obs.abs().amax(1, keepdim=True).clamp(min=0.1)

    def forward(self, obs):
        flat = super().forward(obs)
        if isinstance(flat, torch.Tensor) and flat.dim() == 2 and len(flat):
            flat = F.normalize(F.dropout(self.linear(flat), 0.1, self.training)) / self.scale(flat)
        return flat


@pytest.mark.parametrize("extractor", [Attention, Recurrent, ByKey, OnThePeersClass])
def test_replay_learns_what_eager_does(extractor):
    def trained(backend):
        space, policy = (MIXED, "MultiInputPolicy") if extractor is ByKey else (ENTITIES, "MlpPolicy")
        options = dict(features_extractor_class=extractor, net_arch=[], optimizer_class=torch.optim.SGD)
        settings = dict(n_steps=16, batch_size=8, n_epochs=2, learning_rate=0.1, seed=0, backend=backend)
        model = PPO(policy, Sampled(space), policy_kwargs=options, **settings).learn(48)
        return model, model.predict(space.sample(), deterministic=True)[0]

    (replayed, action), (eager, expected) = trained("replay"), trained("eager")
    torch.testing.assert_close(replayed.policy.state_dict(), eager.policy.state_dict(), atol=1e-4, rtol=1e-3)
    assert action == expected
    assert {piece.recordings for piece in replayed.backend_report().pieces.values()} == {1}
