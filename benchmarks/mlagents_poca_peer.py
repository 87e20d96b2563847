"""ML-Agents' half of mlagents_poca.py: its own trainer learns from the lessons on standard input. It opens no port."""

import json
import sys
import tempfile
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers.poca.trainer import POCATrainer
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.trajectory import AgentStatus, Trajectory
from mlagents_envs.base_env import ActionTuple
from mlagents_ppo_peer import TAGS, as_trajectory, trainer_for, update, weights_of


def with_mates(trajectory: Trajectory, segment: dict, lesson: dict) -> Trajectory:
    mates, width = segment["mates"], lesson["spec"]["continuous"]
    counts, entries = [sum(row) for row in mates["present"]], width + len(lesson["spec"]["branches"])

    def seen(row: int, mate: int) -> list:
        return [np.float32(sensor[row][mate]) for sensor in mates["observations"]]

    def status(row: int, mate: int) -> AgentStatus:
        action = np.float32(mates["notes"][row][mate][:entries])
        action = ActionTuple(action[:width], action[width:].astype(np.int32))
        return AgentStatus(seen(row, mate), mates["rewards"][row] / counts[row], action, not counts[-1])

    steps: list[Any] = []
    for row, step in enumerate(trajectory.steps):
        statuses = [status(row, mate) for mate in range(counts[row])]
        then = np.float32(segment["notes"][0][row][entries : 2 * entries])  # it may have acted before the last update
        step = step._replace(action_probs=LogProbsTuple(then[:width], then[width:]), group_status=statuses)
        steps.append(step._replace(group_reward=0.0 if statuses else mates["rewards"][row]))
    if counts[-1] and not counts[-2]:  # it tells that a group goes on only by the mates of the last step
        steps[-1] = steps[-1]._replace(interrupted=True)
    after = [trajectory.next_obs, *(seen(-1, mate) for mate in range(counts[-1]))]
    if segment["terminated"] and counts[-1] and not lesson["values_the_departed"]:
        del after[0]
    return trajectory._replace(steps=steps, next_obs=after[0], next_group_obs=after[1:])


def learn(lesson: dict) -> dict:
    del lesson["settings"]["hyperparameters"]["shared_critic"]
    with tempfile.TemporaryDirectory() as folder:
        trainer, orders = trainer_for(lesson, folder, POCATrainer), iter(lesson["orders"])
        logs, memories = defaultdict(list), {}
        for tensor, values in zip(weights_of(trainer), lesson["weights"], strict=True):
            tensor.detach().copy_(torch.tensor(values).reshape(tensor.shape))
        trainer._stats_reporter.add_stat = lambda tag, value, *_, **__: logs[tag].append(float(value))
        for segment in lesson["segments"]:
            # Left to itself, its critic has one memory for all agents, which it never clears.
            if segment["starts_episode"]:
                memories[segment["agent"]] = {}, {}
            trainer.optimizer.value_memory_dict, trainer.optimizer.baseline_memory_dict = memories[segment["agent"]]
            trajectory = with_mates(as_trajectory(segment, trainer.policy.actor, lesson["spec"]), segment, lesson)
            trainer._process_trajectory(trajectory)
            if trainer._is_ready_update():
                update(trainer, next(orders))
    weights = [tensor.tolist() for tensor in weights_of(trainer)]
    return {"weights": weights, "logs": {tag: logs[tag] for tag in (*TAGS, "Losses/Baseline Loss")}}


if __name__ == "__main__":
    register_trainer_plugins()
    print(json.dumps([learn(lesson) for lesson in json.load(sys.stdin)]))
