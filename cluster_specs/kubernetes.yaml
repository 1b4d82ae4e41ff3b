# yaml-language-server: $schema=spec.schema.json
# Two workers in pods. Build the image from the Dockerfile, and push it where your cluster can pull it.
cluster:
  worker: {tasks: 2, threads: 1, memory: 2Gi}
data_parallel: true
restarts: 2
backend: kubernetes
kubernetes:
  image: tf-launch:0.2.0
