# Tuned settings for Atari games, which get their wrappers and stack of frames by default.
# The figures are from the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).

atari:
  a2c:
    {steps: 10_000_000, n_envs: 16, ent_coef: 0.01, vf_coef: 0.25,
     policy_kwargs: {optimizer_class: RMSpropTFLike, optimizer_kwargs: {eps: 1e-05}}}
  dqn:
    {steps: 10_000_000, batch_size: 32, buffer_size: 100_000, exploration_final_eps: 0.01, exploration_fraction: 0.1,
     gradient_steps: 1, learning_rate: 0.0001, learning_starts: 100_000, optimize_memory_usage: false,
     target_update_interval: 1000, train_freq: 4}
  ppo:
    {steps: 10_000_000, n_envs: 8, batch_size: 256, clip_range: lin_0.1, ent_coef: 0.01, learning_rate: lin_2.5e-4,
     n_epochs: 4, n_steps: 128, vf_coef: 0.5}
  qrdqn:
    {steps: 10_000_000, exploration_fraction: 0.025, learning_starts: 50_000, optimize_memory_usage: false}
  recurrentppo:
    {steps: 10_000_000, n_envs: 8, env_wrapper: [{AtariWrapper: {terminal_on_life_loss: false}}], frame_stack: 4,
     batch_size: 256, clip_range: lin_0.1, ent_coef: 0.01, learning_rate: lin_2.5e-4, n_epochs: 4, n_steps: 128,
     vf_coef: 0.5, policy_kwargs: {enable_critic_lstm: false, lstm_hidden_size: 128}}
