"""A workload in RLtools' Python package, which compiles its C++ training loop around a Gymnasium environment."""

import ctypes
from typing import Any

import gymnasium as gym
import numpy as np
import rltools

from benchmarks.proof.stopwatch import Stopwatch, Work
from benchmarks.workloads import LEARNING_STARTS, Workload

ENDLESS = 10**8


def compile_loop(workload: Workload) -> Any:
    def make_env() -> gym.Env:
        env = gym.make(workload.env)
        if (env.action_space.high != 1).any():
            env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
        env.reset(seed=0)
        return env

    settings = workload.settings
    (width,) = set(settings["net_arch"])
    shared = {"enable_evaluation": False, "STEP_LIMIT": ENDLESS, "OPTIMIZER_ALPHA": 3e-4}
    for network in ("ACTOR", "CRITIC"):
        shared[f"{network}_HIDDEN_DIM"], shared[f"{network}_NUM_LAYERS"] = width, len(settings["net_arch"]) + 1
        shared[f"{network}_ACTIVATION_FUNCTION"] = "TANH" if workload.algorithm == "PPO" else "RELU"
    if workload.algorithm == "PPO":
        return rltools.PPO(
            make_env,
            N_ENVIRONMENTS=workload.n_envs,
            ON_POLICY_RUNNER_STEPS_PER_ENV=settings["n_steps"],
            BATCH_SIZE=settings["batch_size"],
            N_EPOCHS=settings["n_epochs"],
            **shared,
        )
    return rltools.SAC(
        make_env,
        ACTOR_BATCH_SIZE=settings["batch_size"],
        CRITIC_BATCH_SIZE=settings["batch_size"],
        REPLAY_BUFFER_CAP=settings["buffer_size"],
        N_WARMUP_STEPS=max(LEARNING_STARTS, settings["batch_size"]),  # it refuses fewer random steps than a batch
        N_WARMUP_STEPS_ACTOR=LEARNING_STARTS,
        N_WARMUP_STEPS_CRITIC=LEARNING_STARTS,
        **shared,
    )


def run(watch: Stopwatch) -> None:
    module = compile_loop(watch.workload)
    state, taken = module.State(0), 0
    laps = watch.laps(lambda: Work(taken), ctypes.CDLL(module.__file__).MKL_Set_Num_Threads)
    for steps in laps:
        for _ in range(steps // watch.workload.cycle):
            state.step()
        taken += steps
