# Tuned settings for classic control.
# The figures are from the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).

Acrobot-v1:
  a2c:
    {steps: 500_000, n_envs: 16, normalize: true, ent_coef: 0.0}
  ars:
    {steps: 500_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.1,
     learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  dqn:
    {steps: 100_000, batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1, exploration_fraction: 0.12,
     gamma: 0.99, gradient_steps: -1, learning_rate: 0.00063, learning_starts: 0, target_update_interval: 250,
     train_freq: 4, policy_kwargs: {net_arch: [256, 256]}}
  ppo:
    {steps: 1_000_000, n_envs: 16, normalize: true, ent_coef: 0.0, gae_lambda: 0.94, gamma: 0.99, n_epochs: 4,
     n_steps: 256}
  qrdqn:
    {steps: 100_000, batch_size: 128, buffer_size: 50_000, exploration_final_eps: 0.1, exploration_fraction: 0.12,
     gamma: 0.99, gradient_steps: -1, learning_rate: 0.00063, learning_starts: 0, target_update_interval: 250,
     train_freq: 4, policy_kwargs: {n_quantiles: 25, net_arch: [256, 256]}}
  recurrentppo:
    {steps: 1_000_000, n_envs: 16, normalize: true, ent_coef: 0.0, gae_lambda: 0.94, gamma: 0.99, n_epochs: 4,
     n_steps: 256}
  trpo:
    {steps: 100_000, n_envs: 2, normalize: true, n_steps: 1024}

CartPole-v1:
  a2c:
    {steps: 500_000, n_envs: 8, ent_coef: 0.0}
  ars:
    {steps: 50_000, n_envs: 1, policy: LinearPolicy, n_delta: 2}
  dqn:
    {steps: 50_000, batch_size: 64, buffer_size: 100_000, exploration_final_eps: 0.04, exploration_fraction: 0.16,
     gamma: 0.99, gradient_steps: 128, learning_rate: 0.0023, learning_starts: 1000, target_update_interval: 10,
     train_freq: 256, policy_kwargs: {net_arch: [256, 256]}}
  ppo:
    {steps: 100_000, n_envs: 8, batch_size: 256, clip_range: lin_0.2, ent_coef: 0.0, gae_lambda: 0.8, gamma: 0.98,
     learning_rate: lin_0.001, n_epochs: 20, n_steps: 32}
  qrdqn:
    {steps: 50_000, batch_size: 64, buffer_size: 100_000, exploration_final_eps: 0.04, exploration_fraction: 0.16,
     gamma: 0.99, gradient_steps: 128, learning_rate: 0.0023, learning_starts: 1000, target_update_interval: 10,
     train_freq: 256, policy_kwargs: {n_quantiles: 10, net_arch: [256, 256]}}
  trpo:
    {steps: 100_000, n_envs: 2, batch_size: 512, cg_damping: 0.001, gae_lambda: 0.98, gamma: 0.99,
     learning_rate: 0.001, n_critic_updates: 20, n_steps: 512}

CartPoleNoVel-v1:
  recurrentppo:
    {steps: 100_000, n_envs: 8, normalize: true, batch_size: 256, clip_range: lin_0.2, ent_coef: 0.0,
     gae_lambda: 0.8, gamma: 0.98, learning_rate: lin_0.001, n_epochs: 20, n_steps: 32,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}

MountainCar-v0:
  a2c:
    {steps: 1_000_000, n_envs: 16, normalize: true, ent_coef: 0.0}
  ars:
    {steps: 500_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.1,
     learning_rate: 0.018, n_delta: 8, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  dqn:
    {steps: 120_000, batch_size: 128, buffer_size: 10_000, exploration_final_eps: 0.07, exploration_fraction: 0.2,
     gamma: 0.98, gradient_steps: 8, learning_rate: 0.004, learning_starts: 1000, target_update_interval: 600,
     train_freq: 16, policy_kwargs: {net_arch: [256, 256]}}
  ppo:
    {steps: 1_000_000, n_envs: 16, normalize: true, ent_coef: 0.0, gae_lambda: 0.98, gamma: 0.99, n_epochs: 4,
     n_steps: 16}
  qrdqn:
    {steps: 120_000, batch_size: 128, buffer_size: 10_000, exploration_final_eps: 0.07, exploration_fraction: 0.2,
     gamma: 0.98, gradient_steps: 8, learning_rate: 0.004, learning_starts: 1000, target_update_interval: 600,
     train_freq: 16, policy_kwargs: {n_quantiles: 25, net_arch: [256, 256]}}
  trpo:
    {steps: 100_000, n_envs: 2, normalize: true, n_critic_updates: 20, n_steps: 1024}

MountainCarContinuous-v0:
  a2c:
    {steps: 100_000, n_envs: 4, normalize: true, ent_coef: 0.0, n_steps: 100, sde_sample_freq: 16, use_sde: true,
     policy_kwargs: {log_std_init: 0.0, ortho_init: false}}
  ars:
    {steps: 500_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.2,
     learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  crossq:
    {steps: 50_000, buffer_size: 50_000, gamma: 0.9999, gradient_steps: 32, learning_rate: 0.0007,
     learning_starts: 100, policy_delay: 2, train_freq: 32, use_sde: true,
     policy_kwargs: {log_std_init: -1, net_arch: [64, 64], use_expln: true}}
  ddpg:
    {steps: 300_000, action_noise: ou_0.5, batch_size: 256, gradient_steps: 1, learning_rate: 0.001, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 20_000, n_envs: 1, normalize: true, batch_size: 256, clip_range: 0.1, ent_coef: 0.00429, gae_lambda: 0.9,
     gamma: 0.9999, learning_rate: 7.77e-05, max_grad_norm: 5, n_epochs: 10, n_steps: 8, use_sde: true,
     vf_coef: 0.19, policy_kwargs: {log_std_init: -3.29, ortho_init: false}}
  sac:
    {steps: 50_000, batch_size: 512, buffer_size: 50_000, ent_coef: 0.1, gamma: 0.9999, gradient_steps: 32,
     learning_rate: 0.0003, learning_starts: 0, tau: 0.01, train_freq: 32, use_sde: true,
     policy_kwargs: {log_std_init: -3.67, net_arch: [64, 64], use_expln: true}}
  td3:
    {steps: 300_000, action_noise: ou_0.5, batch_size: 256, gradient_steps: 1, learning_rate: 0.001, train_freq: 1,
     policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 50_000, batch_size: 512, buffer_size: 50_000, ent_coef: 0.1, gamma: 0.9999, gradient_steps: 32,
     learning_rate: 0.0003, learning_starts: 0, tau: 0.01, train_freq: 32, use_sde: true,
     policy_kwargs: {log_std_init: -3.67, net_arch: [64, 64], use_expln: true}}
  trpo:
    {steps: 50_000, n_envs: 2, normalize: true, sde_sample_freq: 4, use_sde: true}

MountainCarContinuousNoVel-v0:
  recurrentppo:
    {steps: 300_000, n_envs: 8, normalize: true, batch_size: 256, clip_range: 0.1, ent_coef: 0.00429,
     gae_lambda: 0.9, gamma: 0.9999, learning_rate: 7.77e-05, max_grad_norm: 5, n_epochs: 10, n_steps: 1024,
     sde_sample_freq: 8, use_sde: true, vf_coef: 0.19,
     policy_kwargs: {enable_critic_lstm: true, log_std_init: 0.0, lstm_hidden_size: 32,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}

MountainCarNoVel-v0:
  recurrentppo:
    {steps: 1_000_000, n_envs: 16, normalize: true, ent_coef: 0.0, gae_lambda: 0.98, gamma: 0.99, n_epochs: 4,
     n_steps: 16}

Pendulum-v1:
  a2c:
    {steps: 1_000_000, n_envs: 8, normalize: true, ent_coef: 0.0, gae_lambda: 0.9, gamma: 0.9,
     learning_rate: lin_7e-4, max_grad_norm: 0.5, n_steps: 8, normalize_advantage: false, use_rms_prop: true,
     use_sde: true, vf_coef: 0.4, policy_kwargs: {log_std_init: -2, ortho_init: false}}
  ars:
    {steps: 2_000_000, n_envs: 1, policy: MlpPolicy, normalize: {norm_obs: true, norm_reward: false}, delta_std: 0.1,
     learning_rate: 0.018, n_delta: 4, n_top: 1, zero_policy: false, policy_kwargs: {net_arch: [16]}}
  crossq:
    {steps: 20_000, policy_delay: 2, policy_kwargs: {net_arch: [256, 256]}}
  ddpg:
    {steps: 20_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  ppo:
    {steps: 100_000, n_envs: 4, clip_range: 0.2, ent_coef: 0.0, gae_lambda: 0.95, gamma: 0.9, learning_rate: 0.001,
     n_epochs: 10, n_steps: 1024, sde_sample_freq: 4, use_sde: true}
  sac:
    {steps: 20_000, learning_rate: 0.001}
  td3:
    {steps: 20_000, action_noise: normal_0.1, buffer_size: 200_000, gamma: 0.98, gradient_steps: 1,
     learning_rate: 0.001, learning_starts: 10_000, train_freq: 1, policy_kwargs: {net_arch: [400, 300]}}
  tqc:
    {steps: 20_000, learning_rate: 0.001}
  trpo:
    {steps: 100_000, n_envs: 2, gamma: 0.9, n_critic_updates: 15, n_steps: 1024, sde_sample_freq: 4, use_sde: true}

PendulumNoVel-v1:
  recurrentppo:
    {steps: 100_000, n_envs: 4, normalize: true, clip_range: 0.2, ent_coef: 0.0, gae_lambda: 0.95, gamma: 0.9,
     learning_rate: 0.001, n_epochs: 10, n_steps: 1024, sde_sample_freq: 4, use_sde: true,
     policy_kwargs: {activation_fn: ReLU, enable_critic_lstm: true, lstm_hidden_size: 64,
       net_arch: {pi: [64], vf: [64]}, ortho_init: false}}
