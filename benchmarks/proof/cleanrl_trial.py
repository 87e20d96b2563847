"""A workload in one of CleanRL's own scripts, unchanged, with the settings as its arguments.

A script has no way to pause, so the stopwatch is read just before a step of its vector environment.
"""

import contextlib
import runpy
import sys
from typing import Any

import gymnasium as gym
import torch

from benchmarks.proof.stopwatch import Stopwatch, torch_work
from benchmarks.workloads import LEARNING_STARTS, PONG, Workload

ENV_IDS = {PONG: f"ale_py:{PONG}", "HalfCheetah-v5": "HalfCheetah-v4"}
"""The scripts need Gymnasium 0.29, which has no later HalfCheetah."""


class Timed(Exception):
    """Leaves the script after the last lap."""


def script_of(workload: Workload) -> str:
    suffix = {PONG: "_atari", "CartPole-v1": ""}.get(workload.env, "_continuous_action")
    return f"cleanrl.{workload.algorithm.lower()}{suffix}"


def arguments_of(workload: Workload) -> list[str]:
    settings = workload.settings
    values = {"env-id": ENV_IDS.get(workload.env, workload.env), "total-timesteps": 10**9}
    if workload.algorithm == "PPO":
        values |= {"num-envs": workload.n_envs, "num-steps": settings["n_steps"], "update-epochs": settings["n_epochs"]}
        values["num-minibatches"] = workload.cycle // settings["batch_size"]
    else:
        values |= {"batch-size": settings["batch_size"], "buffer-size": settings["buffer_size"]}
        values["learning-starts"] = LEARNING_STARTS - 1  # it counts from 0
    if workload.algorithm == "DQN":
        values |= dict.fromkeys(("start-e", "end-e"), settings["exploration_initial_eps"])
        values["train-frequency"] = settings["train_freq"]
        values["target-network-frequency"] = settings["target_update_interval"]
    if workload.algorithm == "SAC":
        values["policy-frequency"] = 1
    switches = ["--no-cuda", "--no-clip-vloss"] if workload.algorithm == "PPO" else ["--no-cuda"]
    return [f"--{name}={value}" for name, value in values.items()] + switches


def run(watch: Stopwatch) -> None:
    taken = target = 0
    laps = watch.laps(torch_work(lambda: taken), torch.set_num_threads)
    step = gym.vector.SyncVectorEnv.step

    def counted_step(envs: Any, actions: Any) -> Any:
        nonlocal taken, target
        if taken == target:
            target += next(laps, 0)
            if taken == target:
                raise Timed
        taken += envs.num_envs
        return step(envs, actions)

    gym.vector.SyncVectorEnv.step = counted_step
    sys.argv[1:] = arguments_of(watch.workload)
    with contextlib.suppress(Timed):
        runpy.run_module(script_of(watch.workload), run_name="__main__", alter_sys=True)
