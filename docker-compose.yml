# Four servers and a coordinator:  docker compose up --build --exit-code-from coordinator
# Another job:                     JOB="jobs/char_lstm.py --steps 100" docker compose up …

x-common: &common
  image: tf-launch
  pull_policy: never  # Built once, by the coordinator's entry.
  networks: [cluster]

x-health: &health
  interval: 2s
  timeout: 10s
  start_period: 120s

services:
  task0:
    <<: *common
    command: serve cluster_specs/compose.yaml local:0
    healthcheck: {<<: *health, test: [CMD, launch, serve, --check, cluster_specs/compose.yaml, "local:0"]}
  task1:
    <<: *common
    command: serve cluster_specs/compose.yaml local:1
    healthcheck: {<<: *health, test: [CMD, launch, serve, --check, cluster_specs/compose.yaml, "local:1"]}
  task2:
    <<: *common
    command: serve cluster_specs/compose.yaml local:2
    healthcheck: {<<: *health, test: [CMD, launch, serve, --check, cluster_specs/compose.yaml, "local:2"]}
  task3:
    <<: *common
    command: serve cluster_specs/compose.yaml local:3
    healthcheck: {<<: *health, test: [CMD, launch, serve, --check, cluster_specs/compose.yaml, "local:3"]}

  coordinator:
    <<: *common
    build: .
    user: root  # Only until the entry point has become the owner of this folder.
    entrypoint: [as-folder-owner, launch]
    command: cluster_specs/compose.yaml ${JOB:-jobs/array_arithmetic.py}
    stop_grace_period: 20s
    volumes:
      - ./jobs:/app/jobs:ro
      - ./runs:/app/runs
    depends_on:
      task0: {condition: service_healthy}
      task1: {condition: service_healthy}
      task2: {condition: service_healthy}
      task3: {condition: service_healthy}

networks:
  cluster:
    internal: true  # A TensorFlow server runs whatever it is sent, so nothing outside may reach one.
