# yaml-language-server: $schema=spec.schema.json
# Four servers, dealt out over the nodes of the allocation.
cluster:
  local: 4
backend: slurm
slurm:  # What to ask for, when launch is not already inside an allocation.
  nodes: 2
  time: "00:30:00"
  flags: [--cpus-per-task=2]
