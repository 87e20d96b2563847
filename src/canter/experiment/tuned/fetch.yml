# Tuned settings for the Fetch robot of gymnasium-robotics.
# The figures are from the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).

FetchPickAndPlace-v1:
  tqc:
    {steps: 1_000_000, batch_size: 2048, buffer_size: 1_000_000, gamma: 0.95, learning_rate: 0.001,
     replay_buffer_class: HerReplayBuffer, tau: 0.05, policy_kwargs: {n_critics: 2, net_arch: [512, 512, 512]},
     replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}}

FetchPush-v1:
  tqc:
    {steps: 1_000_000, batch_size: 2048, buffer_size: 1_000_000, gamma: 0.95, learning_rate: 0.001,
     replay_buffer_class: HerReplayBuffer, tau: 0.05, policy_kwargs: {n_critics: 2, net_arch: [512, 512, 512]},
     replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}}

FetchReach-v1:
  sac:
    {steps: 20_000, normalize: true, batch_size: 256, buffer_size: 1_000_000, ent_coef: auto, gamma: 0.95,
     learning_rate: 0.001, learning_starts: 1000, replay_buffer_class: HerReplayBuffer,
     policy_kwargs: {net_arch: [64, 64]}, replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}}
  tqc:
    {steps: 20_000, normalize: true, batch_size: 256, buffer_size: 1_000_000, ent_coef: auto, gamma: 0.95,
     learning_rate: 0.001, learning_starts: 1000, replay_buffer_class: HerReplayBuffer,
     policy_kwargs: {n_critics: 1, net_arch: [64, 64]},
     replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}}

FetchSlide-v1:
  tqc:
    {steps: 3_000_000, batch_size: 2048, buffer_size: 1_000_000, gamma: 0.95, learning_rate: 0.001,
     replay_buffer_class: HerReplayBuffer, tau: 0.05, policy_kwargs: {n_critics: 2, net_arch: [512, 512, 512]},
     replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}}
