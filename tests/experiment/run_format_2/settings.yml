# The settings of a canter run, with every default filled in.
format: 2
algorithm: ppo
env: Pendulum-v1
steps: 64
seed: 0
n_envs: 1
normalize:
  norm_obs: true
  norm_reward: true
  clip_obs: 10.0
  clip_reward: 10.0
  gamma: 0.99
  epsilon: 1.0e-08
  norm_obs_keys: null
options:
  policy: MlpPolicy
  learning_rate: 0.0003
  n_steps: 16
  batch_size: 16
  n_epochs: 1
  gamma: 0.99
  gae_lambda: 0.95
  clip_range: 0.2
  clip_range_vf: null
  normalize_advantage: true
  ent_coef: 0.0
  vf_coef: 0.5
  max_grad_norm: 0.5
  use_sde: false
  sde_sample_freq: -1
  rollout_buffer_class: null
  rollout_buffer_kwargs: null
  target_kl: null
  stats_window_size: 100
  tensorboard_log: null
  policy_kwargs:
    net_arch:
    - 4
  verbose: 0
  device: auto
  use_masking: false
  backend: eager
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
  g: 3
  max_episode_steps: 30
monitor_kwargs: {}
env_wrapper:
- FrameSkip:
    skip: 3
vec_env_wrapper: []
frame_stack: 2
callback: []
source: the entry Pendulum-v1 of c.yml
git_commit: null
git_dirty: null
script: null
