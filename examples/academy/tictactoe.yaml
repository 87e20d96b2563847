# canter learn examples/academy/tictactoe.yaml --run-id noughts --env pettingzoo.classic.tictactoe_v3:env
# Both players share the brain, so its mean reward stays at 0. Judge it by games against another player.
behaviors:
  player:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 2.0e-3
      beta: 3.0e-2
    network_settings:
      hidden_units: 64
    max_steps: 60000
    summary_freq: 10000
