# The settings of a canter run, with every default filled in.
format: 2
algorithm: td3
env: Pendulum-v1
steps: 16
seed: 42
n_envs: 2
normalize: true
options:
  learning_rate: LinearSchedule(start=0.01, end=0, end_fraction=1)
  buffer_size: 4096
  learning_starts: 0
  batch_size: 8
  tau: 0.005
  gamma: 0.99
  train_freq:
  - 8
  - step
  gradient_steps: 2
  action_noise: NormalActionNoise(mean=[0], sigma=[0.2], dtype=float32)
  replay_buffer_class: ReplayBuffer
  replay_buffer_kwargs: {}
  optimize_memory_usage: false
  n_steps: 1
  policy_delay: 2
  target_policy_noise: 0.2
  target_noise_clip: 0.5
  stats_window_size: 100
  policy_kwargs:
    net_arch:
      pi:
      - 3
      qf:
      - 3
    activation_fn: Tanh
    optimizer_kwargs:
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0
    optimizer_class: Adam
  prioritized_replay: false
  param_noise: null
  support_multi_env: true
  use_sde: false
  sde_sample_freq: -1
  use_sde_at_warmup: false
  use_masking: false
  critic_learning_rate: 0.001
versions:
  OS: Linux-7.3.0-fc-v793-x86_64-with-glibc2.36
  CPU: AMD EPYC (AVX512)
  Python: 3.11.7
  canter: 0.1.0
  PyTorch: 2.13.0+cpu
  GPU Enabled: 'False'
  Numpy: 2.4.6
  Cloudpickle: 3.1.3
  Gymnasium: 1.4.0
  llvmlite: 0.50.0
atari: false
checkpoints: false
checkpoint_every: null
eval_every: null
eval_episodes: 5
imports: []
env_kwargs:
  max_episode_steps: 5
monitor_kwargs: {}
env_wrapper: []
vec_env_wrapper: []
frame_stack: null
callback: []
source: the experiment in experiment.json
git_commit: null
git_dirty: null
script: null
