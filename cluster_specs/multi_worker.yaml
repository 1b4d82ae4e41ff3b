# yaml-language-server: $schema=spec.schema.json
# For MultiWorkerMirroredStrategy: every worker runs the script, with its own TF_CONFIG.
cluster:
  worker: 2
