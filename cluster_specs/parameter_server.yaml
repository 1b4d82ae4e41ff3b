# yaml-language-server: $schema=spec.schema.json
# For ParameterServerStrategy. If your script starts the workers' servers itself, leave `run` out.
cluster:
  chief: 1
  worker: {tasks: 2, run: server, replace: true}  # A lost worker comes back while the job goes on.
  ps: {tasks: 1, run: server}
restarts: 3
