# Tuned settings for MuJoCo.
# The figures are from the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).

Ant-v4:
  a2c:
    {steps: 1_000_000, normalize: true}
  ars:
    {steps: 75_000_000, n_envs: 1, policy: LinearPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.015, n_delta: 60, n_top: 20}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, normalize: true}
  recurrentppo:
    {steps: 1_000_000, normalize: true}
  sac:
    {steps: 1_000_000, learning_starts: 10_000}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 1_000_000, learning_starts: 10_000}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

HalfCheetah-v4:
  a2c:
    {steps: 1_000_000, normalize: true}
  ars:
    {steps: 12_500_000, n_envs: 1, policy: LinearPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: 0, delta_std: 0.03, learning_rate: 0.02, n_delta: 32, n_top: 4}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 64, clip_range: 0.1, ent_coef: 0.000401762,
     gae_lambda: 0.92, gamma: 0.98, learning_rate: 2.0633e-05, max_grad_norm: 0.8, n_epochs: 20, n_steps: 512,
     vf_coef: 0.58096,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 64, clip_range: 0.1, ent_coef: 0.000401762,
     gae_lambda: 0.92, gamma: 0.98, learning_rate: 2.0633e-05, max_grad_norm: 0.8, n_epochs: 20, n_steps: 512,
     vf_coef: 0.58096,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  sac:
    {steps: 1_000_000, learning_starts: 10_000}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 1_000_000, learning_starts: 10_000}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1, target_kl: 0.04}

Hopper-v4:
  a2c:
    {steps: 1_000_000, normalize: true}
  ars:
    {steps: 7_000_000, n_envs: 1, policy: LinearPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.01, n_delta: 8, n_top: 4}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.2, ent_coef: 0.00229519,
     gae_lambda: 0.99, gamma: 0.999, learning_rate: 9.80828e-05, max_grad_norm: 0.7, n_epochs: 5, n_steps: 512,
     vf_coef: 0.835671,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.2, ent_coef: 0.00229519,
     gae_lambda: 0.99, gamma: 0.999, learning_rate: 9.80828e-05, max_grad_norm: 0.7, n_epochs: 5, n_steps: 512,
     vf_coef: 0.835671,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  sac:
    {steps: 1_000_000, learning_starts: 10_000}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 1_000_000, learning_starts: 10_000, top_quantiles_to_drop_per_net: 5}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

Humanoid-v4:
  a2c:
    {steps: 2_000_000, normalize: true}
  ars:
    {steps: 250_000_000, n_envs: 1, policy: LinearPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -5, delta_std: 0.0075, learning_rate: 0.02, n_delta: 256, n_top: 256}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 2_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 10_000_000, n_envs: 1, normalize: true, batch_size: 256, clip_range: 0.3, ent_coef: 0.00238306,
     gae_lambda: 0.9, gamma: 0.95, learning_rate: 3.56987e-05, max_grad_norm: 2, n_epochs: 5, n_steps: 512,
     vf_coef: 0.431892,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  recurrentppo:
    {steps: 10_000_000, n_envs: 1, normalize: true, batch_size: 256, clip_range: 0.3, ent_coef: 0.00238306,
     gae_lambda: 0.9, gamma: 0.95, learning_rate: 3.56987e-05, max_grad_norm: 2, n_epochs: 5, n_steps: 512,
     vf_coef: 0.431892,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  sac:
    {steps: 2_000_000, learning_starts: 10_000}
  td3:
    {steps: 2_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 2_000_000, learning_starts: 10_000}
  trpo:
    {steps: 2_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

HumanoidStandup-v2:
  ppo:
    {steps: 10_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.3, ent_coef: 3.62109e-06,
     gae_lambda: 0.9, gamma: 0.99, learning_rate: 2.55673e-05, max_grad_norm: 0.7, n_epochs: 20, n_steps: 512,
     vf_coef: 0.430793,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}
  recurrentppo:
    {steps: 10_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.3, ent_coef: 3.62109e-06,
     gae_lambda: 0.9, gamma: 0.99, learning_rate: 2.55673e-05, max_grad_norm: 0.7, n_epochs: 20, n_steps: 512,
     vf_coef: 0.430793,
     policy_kwargs: {activation_fn: ReLU, log_std_init: -2,
       net_arch: {pi: [256, 256], vf: [256, 256]}, ortho_init: false}}

HumanoidStandup-v4:
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}

InvertedDoublePendulum-v2:
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 512, clip_range: 0.4, ent_coef: 1.05057e-06,
     gae_lambda: 0.8, gamma: 0.98, learning_rate: 0.000155454, max_grad_norm: 0.5, n_epochs: 10, n_steps: 128,
     vf_coef: 0.695929}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 512, clip_range: 0.4, ent_coef: 1.05057e-06,
     gae_lambda: 0.8, gamma: 0.98, learning_rate: 0.000155454, max_grad_norm: 0.5, n_epochs: 10, n_steps: 128,
     vf_coef: 0.695929}

InvertedPendulum-v2:
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 64, clip_range: 0.4, ent_coef: 1.37976e-07,
     gae_lambda: 0.9, gamma: 0.999, learning_rate: 0.000222425, max_grad_norm: 0.3, n_epochs: 5, n_steps: 32,
     vf_coef: 0.19816}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 64, clip_range: 0.4, ent_coef: 1.37976e-07,
     gae_lambda: 0.9, gamma: 0.999, learning_rate: 0.000222425, max_grad_norm: 0.3, n_epochs: 5, n_steps: 32,
     vf_coef: 0.19816}

Reacher-v2:
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.3, ent_coef: 7.52585e-08,
     gae_lambda: 1.0, gamma: 0.9, learning_rate: 0.000104019, max_grad_norm: 0.9, n_epochs: 5, n_steps: 512,
     vf_coef: 0.950368}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.3, ent_coef: 7.52585e-08,
     gae_lambda: 1.0, gamma: 0.9, learning_rate: 0.000104019, max_grad_norm: 0.9, n_epochs: 5, n_steps: 512,
     vf_coef: 0.950368}

Swimmer-v4:
  a2c:
    {steps: 1_000_000, normalize: true, gamma: 0.9999}
  ars:
    {steps: 2_000_000, n_envs: 1, policy: LinearPolicy, alive_bonus_offset: 0, delta_std: 0.01, learning_rate: 0.02,
     n_delta: 1, n_top: 1}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, gamma: 0.999, learning_rate: 0.001, learning_starts: 5000,
     policy_delay: 3, policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gamma: 0.9999, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, n_envs: 4, normalize: true, batch_size: 256, gae_lambda: 0.98, gamma: 0.9999,
     learning_rate: 0.0006, n_steps: 1024}
  recurrentppo:
    {steps: 1_000_000, n_envs: 4, normalize: true, batch_size: 256, gae_lambda: 0.98, gamma: 0.9999,
     learning_rate: 0.0006, n_steps: 1024}
  sac:
    {steps: 1_000_000, gamma: 0.999, learning_starts: 10_000}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gamma: 0.9999, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 1_000_000, gamma: 0.999, learning_starts: 10_000}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.9999, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

Walker2d-v4:
  a2c:
    {steps: 1_000_000, normalize: true}
  ars:
    {steps: 75_000_000, n_envs: 1, policy: LinearPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -1, delta_std: 0.025, learning_rate: 0.03, n_delta: 40, n_top: 30}
  crossq:
    {steps: 5_000_000, buffer_size: 1_000_000, learning_rate: 0.001, learning_starts: 5000, policy_delay: 3,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [2048, 2048]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.1, ent_coef: 0.000585045,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 5.05041e-05, max_grad_norm: 1, n_epochs: 20, n_steps: 512,
     vf_coef: 0.871923}
  recurrentppo:
    {steps: 1_000_000, n_envs: 1, normalize: true, batch_size: 32, clip_range: 0.1, ent_coef: 0.000585045,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 5.05041e-05, max_grad_norm: 1, n_epochs: 20, n_steps: 512,
     vf_coef: 0.871923}
  sac:
    {steps: 1_000_000, learning_starts: 10_000}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, batch_size: 256, gradient_steps: 1, learning_rate: 0.001,
     learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 1_000_000, learning_starts: 10_000}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}
