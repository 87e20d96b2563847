"""ML-Agents' half of mlagents_ppo.py: its own trainer learns from the lessons on standard input. It opens no port."""

import json
import sys
import tempfile
from collections import defaultdict
from typing import Any
from unittest import mock

import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.ppo.trainer import PPOTrainer
from mlagents.trainers.settings import TrainerSettings
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.torch_entities.agent_action import AgentAction
from mlagents.trainers.trajectory import AgentExperience, Trajectory
from mlagents_envs import base_env

TAGS = ("Losses/Policy Loss", "Losses/Value Loss", "Policy/Learning Rate", "Policy/Epsilon", "Policy/Beta")


def trainer_for(lesson: dict, folder: str, kind: Any = PPOTrainer) -> Any:
    given, spec = lesson["settings"], lesson["spec"]
    config = {key: given[key] for key in ("trainer_type", "hyperparameters", "network_settings", "max_steps")}
    config["reward_signals"] = {
        "extrinsic": {key: given["reward_signals"]["extrinsic"][key] for key in ("gamma", "strength")}
    }
    trainer = kind("B", 1, TrainerSettings.structure(config, TrainerSettings), True, False, 0, folder)
    plain = (base_env.DimensionProperty.NONE,), base_env.ObservationType.DEFAULT, ""
    sensors = [base_env.ObservationSpec(tuple(each["shape"]), *plain) for each in spec["observations"]]
    behavior = base_env.BehaviorSpec(sensors, base_env.ActionSpec(spec["continuous"], tuple(spec["branches"])))
    name = BehaviorIdentifiers.from_name_behavior_id("B?team=0")
    trainer.add_policy(name, trainer.create_policy(name, behavior))
    return trainer


def weights_of(trainer: Any) -> list:
    actor, critic = trainer.policy.actor, trainer.optimizer.critic
    numbers, choices = actor.action_model._continuous_distribution, actor.action_model._discrete_distribution
    tensors = [*actor.network_body.parameters(), *(numbers.mu.parameters() if numbers else ())]
    tensors += [*(choices.parameters() if choices else ()), *([numbers.log_sigma] if numbers else ())]
    tensors += [*(() if critic is actor else critic.network_body.parameters()), *critic.value_heads.parameters()]
    return [tensor for tensor in tensors if tensor.requires_grad]


def as_trajectory(segment: dict, actor: Any, spec: dict) -> Trajectory:
    """With the probabilities that the actor now gives to the segment's actions."""
    sensors, steps = [np.float32(each) for each in segment["observations"]], len(segment["rewards"])
    width, sizes = spec["continuous"], spec["branches"]
    actions = np.float32(segment["notes"][0])[:, : width + len(sizes)]
    numbers, choices = actions[:, :width], actions[:, width:].astype(np.int32)
    allowed = np.array(segment["masks"][:-1]) if sizes else None
    memories = None if segment["memories"] is None else np.float32(segment["memories"])
    with torch.no_grad():
        taken = AgentAction(torch.tensor(numbers), list(torch.tensor(choices).long().T))
        masks = torch.tensor(allowed).float() if sizes else None
        first = None if memories is None else torch.tensor(memories[:1])[None]
        stats = actor.get_stats([torch.tensor(each[:-1]) for each in sensors], taken, masks, first, steps)
    log_probs = stats["log_probs"].flatten().numpy()
    experiences = [
        AgentExperience(
            obs=[each[row] for each in sensors],
            reward=segment["rewards"][row],
            done=segment["ends_episode"] and row == steps - 1,
            action=base_env.ActionTuple(numbers[row], choices[row]),
            action_probs=LogProbsTuple(log_probs[row, :width], log_probs[row, width:]),
            action_mask=np.split(~allowed[row], np.cumsum(sizes)[:-1]) if sizes else None,
            prev_action=choices[row],
            interrupted=not segment["terminated"],
            memory=None if memories is None else memories[row],
            group_status=[],
            group_reward=0.0,
        )
        for row in range(steps)
    ]
    return Trajectory(experiences, [each[-1] for each in sensors], [], str(segment["agent"]), "B?team=0")


def update(trainer: Any, orders: list) -> None:
    """It shuffles its buffer in place, so each epoch's order is given relative to the one before."""
    befores = [np.arange(len(orders[0])), *orders]
    moves = iter([np.argsort(before)[order] for before, order in zip(befores, orders)])
    with mock.patch.object(np.random, "shuffle", lambda places: np.copyto(places, next(moves))):
        trainer._update_policy()


def learn(lesson: dict) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        trainer, orders, logs = trainer_for(lesson, folder), iter(lesson["orders"]), defaultdict(list)
        for tensor, values in zip(weights_of(trainer), lesson["weights"], strict=True):
            tensor.detach().copy_(torch.tensor(values).reshape(tensor.shape))
        trainer._stats_reporter.add_stat = lambda tag, value, *_, **__: logs[tag].append(float(value))
        for segment in lesson["segments"]:
            trainer._process_trajectory(as_trajectory(segment, trainer.policy.actor, lesson["spec"]))
            if trainer._is_ready_update():
                update(trainer, next(orders))
    return {"weights": [tensor.tolist() for tensor in weights_of(trainer)], "logs": {tag: logs[tag] for tag in TAGS}}


if __name__ == "__main__":
    register_trainer_plugins()
    print(json.dumps([learn(lesson) for lesson in json.load(sys.stdin)]))
