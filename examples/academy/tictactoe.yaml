# canter learn examples/academy/tictactoe.yaml --run-id noughts --env classic/tictactoe-v3 --num-envs 16
# Both players share the brain, so its mean reward stays at 0. Judge it by games against another player.
behaviors:
  player:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      learning_rate: 3.0e-3
      beta: 0.15  # without this much variety, the two soon play one game over and over
      beta_schedule: constant
    network_settings:
      hidden_units: 64
    max_steps: 100000
    summary_freq: 20000
