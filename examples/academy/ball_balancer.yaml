# canter learn examples/academy/ball_balancer.yaml --run-id balls --env canter.academy.examples.ball_balancer:BallBalancer
behaviors:
  Ball:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 2048
      learning_rate: 1.0e-3
      beta: 1.0e-3
    network_settings:
      normalize: true
      hidden_units: 64
    max_steps: 200000
    time_horizon: 200
    summary_freq: 20000
