store-loop:
  run: store
  config:
    capacity: 5000
