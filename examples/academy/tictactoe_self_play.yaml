# canter learn examples/academy/tictactoe_self_play.yaml --run-id noughts --env classic/tictactoe-v3 --num-envs 32
behaviors:
  player:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      num_epoch: 8
      learning_rate: 3.0e-3
      beta: 0.2  # early variety shows it the boards that only a poor player brings about
    self_play:
      save_steps: 5000
      swap_steps: 200
      team_change: 1000  # it learns both seats, and forgets neither
      window: 20
    max_steps: 50000
    summary_freq: 10000
