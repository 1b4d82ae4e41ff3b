# yaml-language-server: $schema=spec.schema.json
# Two servers on each of two hosts. Put in names for which `ssh NAME` works without a prompt.
cluster:
  local: [node1, node1, node2, node2]

# If tf-launch is installed at another path there than here:
# python: ~/venv/bin/python
# If peers should reach a host by another name than ssh does:
# hosts:
#   node2: {address: 10.0.0.2}
