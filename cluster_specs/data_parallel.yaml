# yaml-language-server: $schema=spec.schema.json
# A Keras script for one machine trains on both workers, each on cores of its own.
cluster:
  worker: 2
data_parallel: true
pin: true
