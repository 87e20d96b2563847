"""What became of each name that Stable-Baselines 2.10 or an earlier Stable-Baselines3 had, and 2.9 has not."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

Advice = str | Callable[[Mapping[str, Any]], str]
"""A sentence in which "{value}" stands for what was passed, or a function that makes one from all the arguments."""


def _each(names: str, advice: Advice) -> dict[str, Advice]:
    return dict.fromkeys(names.split(), advice)


def _renamed(**new_names: str) -> dict[str, Advice]:
    return {old: f"Write {new}={{value}}." for old, new in new_names.items()}


def _moved(**homes: str) -> dict[str, Advice]:
    return {old: f"Use canter.{home}." for old, home in homes.items()}


def _inside(option: str, **keys: str) -> dict[str, Advice]:
    return {old: f"Write {option}=dict({key}={{value}})." for old, key in keys.items()}


def _batch_size(given: Mapping[str, Any]) -> str:
    rule = "Give batch_size, which is n_steps * n_envs / nminibatches"
    parts, steps = given.get("nminibatches"), given.get("n_steps", 128)
    envs = getattr(given.get("env"), "num_envs", 1)
    if given.get("env") is None or not all(
        isinstance(each, Integral) and int(each) > 0 for each in (parts, steps, envs)
    ):
        return f"{rule}."
    default = "" if "n_steps" in given else ", with n_steps=128, which was the default"
    return f"{rule}: here batch_size={max(steps * envs // parts, 1)}{default}."


def _value_clipping(given: Mapping[str, Any]) -> str:
    value = given.get("cliprange_vf")
    if value is None:
        return "Give clip_range_vf the value of clip_range, which None stood for. It now turns value clipping off."
    if isinstance(value, int | float) and value < 0:
        return "Write clip_range_vf=None, which now turns value clipping off."
    return "Write clip_range_vf={value}."


def _episodes(given: Mapping[str, Any]) -> str:
    return "Leave it out." if given.get("n_episodes_rollout") == -1 else 'Write train_freq=({value}, "episode").'


def _beta(given: Mapping[str, Any]) -> str:
    first, steps = given.get("prioritized_replay_beta0", 0.4), given.get("prioritized_replay_beta_iters")
    share = 1 if steps is None else f"{steps} / total_timesteps"
    return f"Write replay_buffer_kwargs=dict(beta=LinearSchedule({first}, 1, {share}))."


def _one_rate(given: Mapping[str, Any]) -> str:
    if len({repr(given[name]) for name in ("actor_lr", "critic_lr") if name in given}) > 1:
        return "Choose one learning_rate, which actor and critic share."
    return "Write learning_rate={value}, which actor and critic share."


def _schedule(name: str, rate_name: str, default_rate: float) -> dict[str, Advice]:
    def advice(given: Mapping[str, Any]) -> str:
        rate = given.get(rate_name, given.get("learning_rate", default_rate))
        if given.get(name) == "constant":
            return "Leave it out: a learning_rate that is a number is constant."
        if given.get(name) == "linear" and isinstance(rate, float):
            return f"Write learning_rate=LinearSchedule({rate}, 0, 1), from canter.common.utils."
        return "Make learning_rate a function of the progress remaining, which falls from 1 to 0."

    return {name: advice}


_NO_TENSORFLOW = "It was for TensorFlow, and model.policy is now a torch.nn.Module."
_EVALUATION = (
    "Pass callback=EvalCallback(eval_env, eval_freq=..., n_eval_episodes=..., log_path=...) to learn, "
    "from canter.common.callbacks."
)
_HINDSIGHT = (
    'Hindsight is now a replay buffer: write SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, '
    "replay_buffer_kwargs=dict(n_sampled_goal=4)), or the same with another off-policy algorithm."
)
_IMITATION = 'GAIL is a reward signal: PPO(..., reward_signals={"gail": {"demo_path": dataset}}). See also pretrain.'
_NORMALIZE = "Wrap the environment in VecNormalize, from canter.common.vec_env."
_NO_MPI = (
    "MPI is not used: start the script with torchrun in place of mpirun, and PPO, A2C and TRPO average gradients and "
    "statistics over the ranks. canter.distributed has rank and average."
)
_BY_NAME = "Pass the policy's class itself to the model, or add it to the algorithm's policy_aliases."
_LAYER_NORM = _each(
    "LnMlpPolicy LnCnnPolicy", 'Use "MlpPolicy" or "CnnPolicy" with policy_kwargs=dict(layer_norm=True).'
)
_FEED_FORWARD = {"FeedForwardPolicy": 'Use "MlpPolicy" or "CnnPolicy", and shape it with policy_kwargs.'}
_RECURRENT_NAMES = "MlpLstmPolicy CnnLstmPolicy MlpLnLstmPolicy CnnLnLstmPolicy"
_LOGGER_METHODS = {
    "logkv": "record(key, value)",
    "logkv_mean": "record_mean(key, value)",
    "dumpkvs": "dump(step)",
    "record_tabular": "record(key, value)",
    "dump_tabular": "dump(step)",
    **dict.fromkeys(("logkvs", "record_dict"), "record(key, value) for each item"),
    **dict.fromkeys(("getkvs", "get_log_dict"), "name_to_value"),
    "get_level": "level",
}
_LOGGER_FUNCTIONS = ("record", "record_mean", "dump", "log", "debug", "info", "warn", "error", "set_level", "get_dir")

OLD_NAMES: dict[str, dict[str, Advice]] = {
    # Arguments, under the class or function that took them. A class's hold for its subclasses too.
    "BaseAlgorithm()": {
        "n_cpu_tf_sess": "Leave it out. torch.set_num_threads sets the number of threads.",
        "full_tensorboard_log": "Leave it out. A callback can record more, with self.logger.record.",
        "policy_base": "Leave it out, and list the policies' names in the class attribute policy_aliases.",
        **_each("create_eval_env eval_env nb_eval_steps render_eval", _EVALUATION),
        **_inside("policy_kwargs", net_arch="net_arch", layer_norm="layer_norm"),
    },
    "BaseAlgorithm.learn()": {
        **_each("eval_env eval_freq n_eval_episodes eval_log_path", _EVALUATION),
        "replay_wrapper": "Pass replay_buffer_class to the constructor, such as HerReplayBuffer.",
        "seed": "Pass seed={value} to the constructor.",
    },
    "BaseAlgorithm.predict()": {
        "mask": "Write episode_start=..., which marks where episodes start. Forbidden actions go in action_masks.",
    },
    "BaseAlgorithm.action_probability()": _renamed(mask="episode_start"),
    "BaseAlgorithm.save()": {
        **_renamed(save_path="path"),
        "cloudpickle": "Leave it out: there is one format, which loads without running code.",
    },
    "OnPolicyAlgorithm()": _renamed(lam="gae_lambda"),
    "PPO()": {
        **_renamed(cliprange="clip_range", noptepochs="n_epochs"),
        "nminibatches": _batch_size,
        "cliprange_vf": _value_clipping,
        # PPO1's
        **_renamed(timesteps_per_actorbatch="n_steps", clip_param="clip_range", entcoeff="ent_coef"),
        **_renamed(optim_epochs="n_epochs", optim_stepsize="learning_rate", optim_batchsize="batch_size"),
        "adam_epsilon": "Write policy_kwargs=dict(optimizer_kwargs=dict(eps={value})).",
        **_schedule("schedule", "optim_stepsize", 1e-3),
    },
    "A2C()": {
        **_renamed(epsilon="rms_prop_eps"),
        "alpha": "Write policy_kwargs=dict(optimizer_kwargs=dict(alpha={value})).",
        "momentum": "Write policy_kwargs=dict(optimizer_kwargs=dict(momentum={value})).",
        **_schedule("lr_schedule", "learning_rate", 7e-4),
    },
    "TRPO()": {
        **_renamed(timesteps_per_batch="n_steps", max_kl="target_kl", cg_iters="cg_max_steps"),
        **_renamed(vf_stepsize="learning_rate", vf_iters="n_critic_updates"),
        "entcoeff": "Leave it out: TRPO has no entropy bonus. PPO has one, ent_coef.",
    },
    "ARS()": {"layer_norm": "Leave it out: the policies of ARS have none."},
    "OffPolicyAlgorithm()": {
        "random_exploration": "Leave it out. Actions are random for learning_starts steps; then use action_noise.",
        "n_episodes_rollout": _episodes,
        "remove_time_limit_termination": "Leave it out: the buffer tells a time limit from an ending by default.",
        **_each("model_class n_sampled_goal goal_selection_strategy online_sampling max_episode_length", _HINDSIGHT),
    },
    "DQN()": {
        **_renamed(target_network_update_freq="target_update_interval"),
        **_inside("replay_buffer_kwargs", prioritized_replay_alpha="alpha", prioritized_replay_eps="eps"),
        **_inside("policy_kwargs", dueling="dueling"),
        **_each("prioritized_replay_beta0 prioritized_replay_beta_iters", _beta),
    },
    "DDPG()": {
        **_renamed(nb_train_steps="gradient_steps", nb_rollout_steps="train_freq", memory_limit="buffer_size"),
        **_renamed(memory_policy="replay_buffer_class"),
        **_each("actor_lr critic_lr", _one_rate),
        **_each("normalize_observations observation_range normalize_returns return_range enable_popart", _NORMALIZE),
        "reward_scale": "Wrap the environment in gymnasium.wrappers.TransformReward.",
        "critic_l2_reg": (
            "The nearest, for the actor too, is policy_kwargs=dict(optimizer_kwargs=dict(weight_decay={value}))."
        ),
        "clip_norm": "Leave it out: DDPG does not clip its gradients.",
        "param_noise_adaption_interval": "Leave it out: the noise adapts every 50 gradient steps.",
        "render": 'Make the environment with render_mode="human".',
    },
    "BaseModel()": {
        **_renamed(layers="net_arch"),
        "n_lstm": 'Write lstm_hidden_size={value}, with a recurrent policy such as "MlpLstmPolicy".',
        "act_fun": "Give activation_fn a class from torch.nn, such as nn.ReLU.",
        "cnn_extractor": "Give features_extractor_class a subclass of BaseFeaturesExtractor.",
        "feature_extraction": 'Leave it out, and choose between "MlpPolicy" and "CnnPolicy".',
        "reg_weight": "Leave it out: Stable-Baselines 2 did not use it either.",
        "sde_net_arch": "Leave it out: gSDE reads the last hidden layer of the policy.",
    },
    "ReplayBuffer()": {
        **_renamed(size="buffer_size"),
        "online_sampling": "Leave it out: new goals are always drawn when a batch is.",
        "max_episode_length": "Leave it out: episodes may have any length.",
        "her_ratio": "Give n_sampled_goal, which is her_ratio / (1 - her_ratio).",
    },
    "configure()": _renamed(format_strs="format_strings"),
    "is_image_space()": {"channels_last": "Leave it out: where the channels are is told from the shape."},
    "make_atari_env()": {
        **_renamed(num_env="n_envs"),
        **_inside("monitor_kwargs", allow_early_resets="allow_early_resets"),
        **_inside("vec_env_kwargs", start_method="start_method"),
        "use_subprocess": "For processes, write vec_env_cls=SubprocVecEnv.",
    },
    "AtariWrapper()": {
        **_renamed(episode_life="terminal_on_life_loss", clip_rewards="clip_reward"),
        "frame_stack": "Wrap the vector environment in VecFrameStack(envs, n_stack=4).",
        "scale": "Leave it out: the policy divides images by 255.",
    },
    # Attributes, under their class.
    "BaseAlgorithm": {
        "load_parameters": "Use set_parameters, which takes a file or what get_parameters returned.",
        "get_parameter_list": "Use model.policy.parameters(), or get_parameters() for them by name.",
        "setup_model": "It is now _setup_model, which the constructor calls.",
        "replay_buffer_add": "Use model.replay_buffer.add.",
        **_each("sess graph", _NO_TENSORFLOW),
    },
    "Logger": {old: f"Use {new}." for old, new in _LOGGER_METHODS.items()},
    "VecNormalize": {
        "save_running_average": "Use save(path).",
        "load_running_average": "Use VecNormalize.load(path, envs).",
    },
    "policy names": {
        **_LAYER_NORM,
        **_each(_RECURRENT_NAMES, "Recurrent policies are for RecurrentPPO, PPO and A2C."),
    },
    # Classes, functions and modules, under the module that had them.
    "canter": {
        **_each("PPO2 ppo2", "Use canter.PPO."),
        **_each("PPO1 ppo1", f"Use canter.PPO. {_NO_MPI}"),
        **_each("ACER acer", "ACER was dropped. The nearest is PPO, or DQN or Rainbow to reuse old experience."),
        **_each("ACKTR acktr", "ACKTR was dropped. The nearest is TRPO, which also takes natural gradients, or A2C."),
        **_each("GAIL gail", _IMITATION),
        **_moved(deepq="dqn", trpo_mpi="trpo", bench="common.monitor", results_plotter="common.results_plotter"),
        "logger": "Use model.logger, which canter.common.logger.configure and model.set_logger replace.",
    },
    "canter.common": {
        **_moved(cmd_util="common.env_util", make_vec_env="common.env_util.make_vec_env"),
        **_moved(identity_env="common.envs", bit_flipping_env="common.envs"),
        **_moved(schedules="common.utils, whose schedules are functions of the progress remaining, from 1 to 0"),
        **_moved(math_util="common.utils", explained_variance="common.utils.explained_variance"),
        **_moved(tile_images="common.vec_env.base_vec_env.tile_images", cg="common.utils.conjugate_gradient_solver"),
        **_moved(tf_layers="common.torch_layers", input="common.preprocessing"),
        **_moved(segment_tree="common.buffers.PrioritizedReplayBuffer", BaseRLModel="common.base_class.BaseAlgorithm"),
        **_each("misc_util set_global_seeds", "To seed, use canter.common.utils.set_random_seed."),
        **_each("mpi_adam mpi_moments mpi_running_mean_std", _NO_MPI),
        "runners": "Override the model's collect_rollouts.",
        "tf_util": _NO_TENSORFLOW,
    },
    "canter.common.base_class": _moved(
        BaseRLModel="common.base_class.BaseAlgorithm",
        ActorCriticRLModel="common.on_policy_algorithm.OnPolicyAlgorithm",
        OffPolicyRLModel="common.off_policy_algorithm.OffPolicyAlgorithm",
    ),
    "canter.common.policies": {
        **{
            name: f'Pass the name, "{name}", to the model.'
            for name in ("MlpPolicy", "CnnPolicy", *_RECURRENT_NAMES.split())
        },
        **_FEED_FORWARD,
        **_each("LstmPolicy RecurrentActorCriticPolicy", "Use canter.common.recurrent.policies."),
        **_each("register_policy get_policy_from_name", _BY_NAME),
        **_moved(nature_cnn="common.torch_layers.NatureCNN", mlp_extractor="common.torch_layers.MlpExtractor"),
    },
    "canter.common.logger": {
        **{
            old: f"Each model has a logger of its own: use model.logger.{new}."
            for old, new in (_LOGGER_METHODS | {name: name for name in _LOGGER_FUNCTIONS}).items()
        },
        **_each("ScopedConfigure reset", "Each model has a logger of its own: use model.set_logger(configure(...))."),
    },
    "canter.common.atari_wrappers": {
        **_each("make_atari wrap_deepmind", "Use AtariWrapper, or canter.common.env_util.make_atari_env."),
        **_each("FrameStack LazyFrames", "Use canter.common.vec_env.VecFrameStack."),
        "ScaledFloatFrame": "Leave it out: the policy divides images by 255.",
    },
    "canter.common.vec_env": {"obs_dict_wrapper": 'Dict observations need no wrapper: use "MultiInputPolicy".'},
    "canter.common.vec_env.stacked_observations": {"StackedDictObservations": "Use StackedObservations."},
    "canter.her": {
        **_each("HER her HERGoalEnvWrapper HindsightExperienceReplayWrapper utils", _HINDSIGHT),
        **_moved(replay_buffer="her.her_replay_buffer"),
    },
    "canter.ddpg": {
        **_each(
            "noise AdaptiveParamNoiseSpec NormalActionNoise OrnsteinUhlenbeckActionNoise", "Use canter.common.noise."
        ),
        **_LAYER_NORM,
    },
    **{f"canter.{name}.policies": _LAYER_NORM | _FEED_FORWARD for name in ("ddpg", "dqn", "sac", "td3")},
}
