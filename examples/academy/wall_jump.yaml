# canter learn examples/academy/wall_jump.yaml --run-id walls --env canter.academy.examples.wall_jump:WallJump \
#     --curriculum examples/academy/wall_jump_curriculum
default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 128
    buffer_size: 2048
    learning_rate: 2.0e-3
    beta: 1.0e-2
  network_settings:
    normalize: true
    hidden_units: 64
  time_horizon: 64
  summary_freq: 10000
behaviors:
  SmallWall:
    max_steps: 60000
  BigWall:
    max_steps: 80000
