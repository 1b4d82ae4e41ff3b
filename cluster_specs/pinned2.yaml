# yaml-language-server: $schema=spec.schema.json
# Two servers with cores of their own, for `launch place`.
cluster:
  local: 2
pin: true
