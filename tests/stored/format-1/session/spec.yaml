cluster:
  local:
    tasks:
    - localhost:39629
    - localhost:45833
    - localhost:45811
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
