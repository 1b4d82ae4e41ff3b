# yaml-language-server: $schema=spec.schema.json
# For ParameterServerStrategy. If your script starts the workers' servers itself, leave `run` out.
cluster:
  chief: 1
  worker: {tasks: 2, run: server}
  ps: {tasks: 1, run: server}
