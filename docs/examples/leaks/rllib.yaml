rllib-loop:
  run: rllib
  config:
    capacity: 5000
