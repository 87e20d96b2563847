"""A workload in Tianshou 2, with its own networks, collector and trainer."""

from typing import Any

import gymnasium as gym
import torch
from tianshou import algorithm as algorithms
from tianshou.algorithm.modelfree import ddpg, dqn, reinforce, sac
from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import Net

from benchmarks.proof.stopwatch import Stopwatch, torch_work
from benchmarks.workloads import LEARNING_STARTS, PONG, Workload


def make_env(name: str) -> gym.Env:
    if name != PONG:
        return gym.make(name)
    from tianshou.env.atari.atari_wrapper import wrap_deepmind

    return wrap_deepmind(gym.make(f"ale_py:{name}"))


def nature_cnn(env: Any, **options: Any) -> torch.nn.Module:
    from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet

    return ScaledObsInputActionReprNet(DQNet(*env.observation_space.shape, int(env.action_space.n), **options))


def mlp(workload: Workload, env: Any, **options: Any) -> Net:
    return Net(state_shape=env.observation_space.shape, hidden_sizes=workload.settings["net_arch"], **options)


def gaussian(mean_and_std: tuple[torch.Tensor, torch.Tensor]) -> torch.distributions.Distribution:
    return torch.distributions.Independent(torch.distributions.Normal(*mean_and_std), 1)


def on_policy(workload: Workload, env: Any) -> Any:
    space = env.action_space
    if workload.env == PONG:
        for_actor = for_critic = nature_cnn(env, features_only=True, output_dim_added_layer=512)
    else:
        for_actor, for_critic = (mlp(workload, env, activation=torch.nn.Tanh) for _ in range(2))
    if isinstance(space, gym.spaces.Discrete):
        actor = discrete.DiscreteActor(preprocess_net=for_actor, action_shape=int(space.n), softmax_output=False)
        policy = reinforce.DiscreteActorPolicy(actor=actor, action_space=space)
    else:
        actor = continuous.ContinuousActorProbabilistic(
            preprocess_net=for_actor, action_shape=space.shape, unbounded=True
        )
        policy = reinforce.ProbabilisticActorPolicy(actor=actor, dist_fn=gaussian, action_space=space)
    critic = discrete.DiscreteCritic(preprocess_net=for_critic)
    optimizer = AdamOptimizerFactory(3e-4) if workload.algorithm == "PPO" else RMSpropOptimizerFactory(7e-4, eps=1e-5)
    algorithm = getattr(algorithms, workload.algorithm)
    return algorithm(policy=policy, critic=critic, optim=optimizer, max_grad_norm=0.5, ent_coef=0.0)


def q_learning(workload: Workload, env: Any) -> Any:
    space = env.action_space
    network = nature_cnn(env) if workload.env == PONG else mlp(workload, env, action_shape=int(space.n))
    exploration = workload.settings["exploration_initial_eps"]
    policy = dqn.DiscreteQLearningPolicy(model=network, action_space=space, eps_training=exploration)
    updates = workload.settings["target_update_interval"] // workload.settings["train_freq"]
    return algorithms.DQN(policy=policy, optim=AdamOptimizerFactory(1e-4), target_update_freq=updates, is_double=False)


def two_critics(workload: Workload, env: Any) -> Any:
    space, adam = env.action_space, AdamOptimizerFactory(3e-4)
    first, second = (
        continuous.ContinuousCritic(preprocess_net=mlp(workload, env, action_shape=space.shape, concat=True))
        for _ in range(2)
    )
    shared = {"policy_optim": adam, "critic": first, "critic_optim": adam, "critic2": second, "critic2_optim": adam}
    body = {"preprocess_net": mlp(workload, env), "action_shape": space.shape}
    if workload.algorithm == "TD3":
        actor = continuous.ContinuousActorDeterministic(**body)
        return algorithms.TD3(policy=ddpg.ContinuousDeterministicPolicy(actor=actor, action_space=space), **shared)
    actor = continuous.ContinuousActorProbabilistic(**body, unbounded=True, conditioned_sigma=True)
    alpha = sac.AutoAlpha(-space.shape[0], 0.0, adam)
    return algorithms.SAC(policy=sac.SACPolicy(actor=actor, action_space=space), alpha=alpha, **shared)


def run(watch: Stopwatch) -> None:
    workload, settings = watch.workload, watch.workload.settings
    torch.manual_seed(0)
    members = [make_env(workload.env) for _ in range(workload.n_envs)]
    envs = DummyVectorEnv([lambda env=env: env for env in members])
    envs.seed(0)
    make = {"PPO": on_policy, "A2C": on_policy, "DQN": q_learning}.get(workload.algorithm, two_critics)
    algorithm = make(workload, members[0])
    frames = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if workload.env == PONG else {}
    buffer = VectorReplayBuffer(settings.get("buffer_size", workload.cycle), workload.n_envs, **frames)
    collector = Collector(algorithm, envs, buffer, exploration_noise=workload.algorithm == "DQN")
    shared = {"training_collector": collector, "batch_size": settings["batch_size"], "show_progress": False}
    if make is on_policy:
        params = OnPolicyTrainerParams(
            collection_step_num_env_steps=workload.cycle, update_step_num_repetitions=settings["n_epochs"], **shared
        )
    else:
        every = settings["train_freq"]
        params = OffPolicyTrainerParams(
            collection_step_num_env_steps=every, update_step_num_gradient_steps_per_sample=1 / every, **shared
        )
    trainer = algorithm.create_trainer(params)
    trainer.reset()
    if make is not on_policy:
        collector.collect(n_step=LEARNING_STARTS, random=True)
    target = 0
    for steps in watch.laps(torch_work(lambda: collector.collect_step), torch.set_num_threads):
        target += steps
        params.epoch_num_steps = target - collector.collect_step
        trainer.execute_epoch()
