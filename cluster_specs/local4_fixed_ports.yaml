# yaml-language-server: $schema=spec.schema.json
# For programs that have their addresses written in, such as grpc://localhost:2222.
cluster:
  local:
    - localhost:2222
    - localhost:2223
    - localhost:2224
    - localhost:2225
