cluster:
  local:
    tasks:
    - localhost:54817
    - localhost:54529
    - localhost:59423
    run: server
backend: local
restarts: 0
start_timeout: 120.0
freeze_timeout: 30.0
grace_period: 10.0
stall_notice: 120.0
expose: false
slurm:
  nodes: 1
