"""What the real ML-Agents' reward signals make of fixed weights, steps and noise, for tests/signals/test_formulas.py.

From the repository's root, with a Python that has mlagents 1.1.0:
    python -m benchmarks.mlagents_signals_peer > tests/signals/mlagents.json
"""

import json
from typing import Any
from unittest import mock

import numpy as np
import torch

ROWS, SEEN, CONTINUOUS, BRANCHES, UNITS, RATE, UPDATES = 6, 4, 2, (3, 2), 8, 0.003, 3
CASES = {
    "curiosity": ("curiosity", {"strength": 0.25}),
    "rnd": ("rnd", {"strength": 0.5}),
    "gail": ("gail", {"strength": 0.5}),
    "gail on actions": ("gail", {"use_actions": True}),
    "vail": ("gail", {"use_actions": True, "use_vail": True}),
}


def pattern(shape: Any, phase: float = 0.0, first_row: int = 0) -> np.ndarray:
    """Numbers from -1 to 1 that both libraries can make."""
    rows, columns = np.indices((shape[0], shape[1] if len(shape) > 1 else 1))
    return np.sin(1.3 * (rows + first_row + 1) * (columns + 1.7) + phase).reshape(shape).astype(np.float32)


def set_weights(network: torch.nn.Module, phase: float = 0.0, first_row: int = 0) -> None:
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = 2 * pattern(layer.weight.shape, phase, first_row) / layer.in_features**0.5
            layer.weight.data.copy_(torch.tensor(weight))
            layer.bias.data.copy_(torch.tensor(pattern(layer.bias.shape, phase, first_row) / 10))


def noise(kind: str, shape: Any) -> torch.Tensor:
    return torch.tensor(pattern(shape) if kind == "normal" else (pattern(shape) + 1) / 2)


def steps(phase: int) -> tuple[np.ndarray, ...]:
    """Observations with one more row, both kinds of action, and which step ends the episode."""
    choices = (np.arange(ROWS)[:, None] + phase) % np.array(BRANCHES)
    return (
        pattern((ROWS + 1, SEEN), phase),
        pattern((ROWS, CONTINUOUS), phase + 1),
        choices,
        np.arange(ROWS) == ROWS - 1,
    )


def _buffer(phase: int) -> Any:
    from mlagents.trainers.buffer import AgentBuffer, BufferKey
    from mlagents.trainers.trajectory import ObsUtil

    buffer, (seen, numbers, choices, ends) = AgentBuffer(), steps(phase)
    columns = {ObsUtil.get_name_at(0): seen[:-1], ObsUtil.get_name_at_next(0): seen[1:], BufferKey.DONE: ends}
    columns.update({BufferKey.CONTINUOUS_ACTION: numbers, BufferKey.DISCRETE_ACTION: choices})
    for key, column in {**columns, BufferKey.MASKS: np.ones(ROWS)}.items():
        buffer[key].extend(column)
    return buffer


def _provider(name: str, options: dict[str, Any]) -> Any:
    from mlagents.trainers import settings
    from mlagents.trainers.torch_entities.components import reward_providers
    from mlagents_envs import base_env as env

    sensor = env.ObservationSpec((SEEN,), (env.DimensionProperty.NONE,), env.ObservationType.DEFAULT, "seen")
    spec, kind = env.BehaviorSpec([sensor], env.ActionSpec(CONTINUOUS, BRANCHES)), settings.RewardSignalType(name)
    options = dict(options, learning_rate=RATE, network_settings=settings.NetworkSettings(hidden_units=UNITS))
    chosen = kind.to_settings()(**options, **({"demo_path": "unread"} if name == "gail" else {}))
    expert = mock.Mock(sample_mini_batch=lambda *_: _buffer(2))
    with mock.patch.object(reward_providers.gail_reward_provider, "demo_to_buffer", return_value=(None, expert)):
        provider = reward_providers.create_reward_provider(kind, spec, chosen)
    for key, network in provider.get_modules().items():
        set_weights(network, phase=key.endswith("target"))
        if name == "curiosity":  # canter has one layer for both kinds of action
            set_weights(network.discrete_action_prediction, first_row=CONTINUOUS)
    return provider


def main() -> None:
    results = {}
    for case, (name, options) in CASES.items():
        provider, batch, results[case] = _provider(name, options), _buffer(0), []
        for _ in range(UPDATES):
            rewards = (provider.evaluate(batch) * provider.strength).tolist()
            with (
                mock.patch("torch.rand", lambda shape: noise("uniform", shape) if shape[1] == SEEN else 0.25),
                mock.patch("torch.randn_like", lambda like: noise("normal", like.shape)),
            ):
                results[case].append({"rewards": rewards, **{k: float(v) for k, v in provider.update(batch).items()}})
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
