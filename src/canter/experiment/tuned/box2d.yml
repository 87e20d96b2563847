# Tuned settings for Box2D.
# The figures are from the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).

BipedalWalker-v3:
  a2c:
    {steps: 5_000_000, n_envs: 16, normalize: true, ent_coef: 0.0, gae_lambda: 0.9, gamma: 0.99,
     learning_rate: lin_0.00096, max_grad_norm: 0.5, n_steps: 8, normalize_advantage: false, use_rms_prop: true,
     use_sde: true, vf_coef: 0.4, policy_kwargs: {log_std_init: -2, ortho_init: false}}
  ars:
    {steps: 100_000_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -0.1, delta_std: 0.0075, learning_rate: 0.02, n_delta: 64, n_top: 32,
     policy_kwargs: {net_arch: [16]}}
  crossq:
    {steps: 200_000, buffer_size: 300_000, gamma: 0.98, learning_starts: 10_000,
     policy_kwargs: {net_arch: {pi: [256, 256], qf: [1024, 1024]}}}
  ddpg:
    {steps: 1_000_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 5_000_000, n_envs: 32, normalize: true, batch_size: 64, clip_range: 0.18, ent_coef: 0.0,
     gae_lambda: 0.95, gamma: 0.999, learning_rate: 0.0003, n_epochs: 10, n_steps: 2048}
  recurrentppo:
    {steps: 5_000_000, n_envs: 32, normalize: true, batch_size: 256, clip_range: 0.18, ent_coef: 0.0,
     gae_lambda: 0.95, gamma: 0.999, learning_rate: 0.0003, n_epochs: 10, n_steps: 256,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}
  sac:
    {steps: 500_000, batch_size: 256, buffer_size: 300_000, ent_coef: auto, gamma: 0.98, gradient_steps: 64,
     learning_rate: 0.00073, learning_starts: 10_000, tau: 0.02, train_freq: 64, use_sde: true,
     policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}}
  td3:
    {steps: 1_000_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 500_000, batch_size: 256, buffer_size: 300_000, ent_coef: auto, gamma: 0.98, gradient_steps: 64,
     learning_rate: 0.00073, learning_starts: 10_000, tau: 0.02, train_freq: 64, use_sde: true,
     policy_kwargs: {log_std_init: -3, net_arch: [400, 300], use_expln: true}}
  trpo:
    {steps: 1_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

BipedalWalkerHardcore-v3:
  a2c:
    {steps: 200_000_000, n_envs: 32, normalize: true, ent_coef: 0.001, gae_lambda: 0.9, gamma: 0.99,
     learning_rate: lin_0.0008, max_grad_norm: 0.5, n_steps: 8, normalize_advantage: false, use_rms_prop: true,
     use_sde: true, vf_coef: 0.4, policy_kwargs: {log_std_init: -2, ortho_init: false}}
  ars:
    {steps: 500_000_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false},
     alive_bonus_offset: -0.1, delta_std: 0.0075, learning_rate: 0.02, n_delta: 64, n_top: 32,
     policy_kwargs: {net_arch: [16]}}
  ddpg:
    {steps: 10_000_000, action_noise: normal_0.1, batch_size: 256, buffer_size: 1_000_000, gamma: 0.99,
     learning_rate: lin_7e-4, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 100_000_000, n_envs: 16, normalize: true, batch_size: 64, clip_range: lin_0.2, ent_coef: 0.001,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: lin_2.5e-4, n_epochs: 10, n_steps: 2048}
  recurrentppo:
    {steps: 100_000_000, n_envs: 32, normalize: true, batch_size: 256, clip_range: lin_0.2, ent_coef: 0.001,
     gae_lambda: 0.95, gamma: 0.999, learning_rate: lin_3e-4, n_epochs: 10, n_steps: 256,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}
  sac:
    {steps: 10_000_000, batch_size: 256, buffer_size: 1_000_000, ent_coef: 0.005, gamma: 0.99, gradient_steps: 1,
     learning_rate: lin_7.3e-4, learning_starts: 10_000, tau: 0.01, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  td3:
    {steps: 10_000_000, action_noise: normal_0.1, batch_size: 256, buffer_size: 1_000_000, gamma: 0.99,
     learning_rate: lin_7e-4, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 2_000_000, batch_size: 256, buffer_size: 1_000_000, ent_coef: auto, gamma: 0.99, gradient_steps: 1,
     learning_rate: lin_7.3e-4, learning_starts: 10_000, tau: 0.01, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  trpo:
    {steps: 10_000_000, n_envs: 2, normalize: true, batch_size: 128, cg_damping: 0.1, cg_max_steps: 25,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: 0.001, n_critic_updates: 20, n_steps: 1024,
     sub_sampling_factor: 1}

CarRacing-v3:
  ppo:
    {steps: 4_000_000, n_envs: 8, normalize: {norm_obs: false, norm_reward: true},
     env_wrapper: [{FrameSkip: {skip: 2}}, {YAMLCompatResizeObservation: {shape: [64, 64]}},
       {GrayscaleObservation: {keep_dim: true}}], frame_stack: 2, batch_size: 128, clip_range: 0.2, ent_coef: 0.0,
     gae_lambda: 0.95, gamma: 0.99, learning_rate: lin_1e-4, max_grad_norm: 0.5, n_epochs: 10, n_steps: 512,
     sde_sample_freq: 4, use_sde: true, vf_coef: 0.5,
     policy_kwargs: {activation_fn: GELU, log_std_init: -2, net_arch: {pi: [256], vf: [256]}, ortho_init: false}}
  recurrentppo:
    {steps: 4_000_000, n_envs: 8, normalize: {norm_obs: false, norm_reward: true},
     env_wrapper: [{YAMLCompatResizeObservation: {shape: [64, 64]}}, {GrayscaleObservation: {keep_dim: true}}],
     frame_stack: 2, batch_size: 128, clip_range: 0.2, ent_coef: 0.0, gae_lambda: 0.95, gamma: 0.99,
     learning_rate: lin_1e-4, max_grad_norm: 0.5, n_epochs: 10, n_steps: 512, sde_sample_freq: 4, use_sde: true,
     vf_coef: 0.5,
     policy_kwargs: {activation_fn: GELU, enable_critic_lstm: false, log_std_init: -2, lstm_hidden_size: 128,
       ortho_init: false}}

LunarLander-v3:
  a2c:
    {steps: 200_000, n_envs: 8, ent_coef: 1e-05, gamma: 0.995, learning_rate: lin_0.00083, n_steps: 5}
  ars:
    {steps: 2_000_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.1,
     learning_rate: 0.018, n_delta: 6, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  dqn:
    {steps: 100_000, batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1, exploration_fraction: 0.12,
     gamma: 0.99, gradient_steps: -1, learning_rate: 0.00063, learning_starts: 0, target_update_interval: 250,
     train_freq: 4, policy_kwargs: {net_arch: [256, 256]}}
  ppo:
    {steps: 1_000_000, n_envs: 16, batch_size: 64, ent_coef: 0.01, gae_lambda: 0.98, gamma: 0.999, n_epochs: 4,
     n_steps: 1024}
  qrdqn:
    {steps: 100_000, batch_size: 128, buffer_size: 100_000, exploration_final_eps: 0.18, exploration_fraction: 0.24,
     gamma: 0.995, gradient_steps: -1, learning_rate: lin_1.5e-3, learning_starts: 10_000, target_update_interval: 1,
     train_freq: 256, policy_kwargs: {n_quantiles: 170, net_arch: [256, 256]}}
  trpo:
    {steps: 200_000, n_envs: 2, cg_damping: 0.01, gae_lambda: 0.98, gamma: 0.99, learning_rate: 0.001,
     n_critic_updates: 15, n_steps: 512}

LunarLanderContinuous-v3:
  a2c:
    {steps: 5_000_000, n_envs: 4, normalize: true, ent_coef: 0.0, gae_lambda: 0.9, gamma: 0.99,
     learning_rate: lin_7e-4, max_grad_norm: 0.5, n_steps: 8, normalize_advantage: false, use_rms_prop: true,
     use_sde: true, vf_coef: 0.4, policy_kwargs: {log_std_init: -2, ortho_init: false}}
  ars:
    {steps: 2_000_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.1,
     learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  crossq:
    {steps: 200_000, buffer_size: 1_000_000, learning_starts: 10_000}
  ddpg:
    {steps: 300_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 1_000_000, n_envs: 16, batch_size: 64, ent_coef: 0.01, gae_lambda: 0.98, gamma: 0.999, n_epochs: 4,
     n_steps: 1024}
  sac:
    {steps: 500_000, batch_size: 256, buffer_size: 1_000_000, ent_coef: auto, gamma: 0.99, gradient_steps: 1,
     learning_rate: lin_7.3e-4, learning_starts: 10_000, tau: 0.01, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  td3:
    {steps: 300_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 500_000, batch_size: 256, buffer_size: 1_000_000, ent_coef: auto, gamma: 0.99, gradient_steps: 1,
     learning_rate: lin_7.3e-4, learning_starts: 10_000, tau: 0.01, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  trpo:
    {steps: 100_000, n_envs: 2, normalize: true, n_critic_updates: 20, n_steps: 1024}

LunarLanderContinuousNoVel-v2:
  recurrentppo:
    {steps: 5_000_000, n_envs: 32, normalize: true, batch_size: 128, ent_coef: 0.01, gae_lambda: 0.98, gamma: 0.999,
     n_epochs: 4, n_steps: 512,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}

LunarLanderNoVel-v2:
  recurrentppo:
    {steps: 5_000_000, n_envs: 32, normalize: true, batch_size: 128, ent_coef: 0.01, gae_lambda: 0.98, gamma: 0.999,
     n_epochs: 4, n_steps: 512,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}
