# yaml-language-server: $schema=spec.schema.json
# Four servers on this machine, on free ports: /job:local/task:0 to /job:local/task:3.
cluster:
  local: 4
