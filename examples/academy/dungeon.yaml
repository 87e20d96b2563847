# canter learn examples/academy/dungeon.yaml --run-id dungeon --env canter.academy.examples.dungeon:Dungeon
behaviors:
  Prisoner:
    trainer_type: poca
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 2.0e-3
      beta: 0.01
    network_settings:
      hidden_units: 32
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.95
    max_steps: 60000
    time_horizon: 20
    summary_freq: 10000
