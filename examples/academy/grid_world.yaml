# canter learn examples/academy/grid_world.yaml --run-id grid --env canter.academy.examples.grid_world:GridWorld
behaviors:
  Grid:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 2.0e-3
      shared_critic: true
    network_settings:
      hidden_units: 64
      num_layers: 1
      vis_encode_type: simple
    reward_signals:
      extrinsic:
        gamma: 0.9
    max_steps: 150000
    time_horizon: 30
    summary_freq: 15000
