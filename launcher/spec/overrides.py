"""`--set KEY=VALUE`, laid over a spec's tree before it is read, so that it gets the same checks."""

import difflib

import yaml

from launcher.errors import InputError
from launcher.spec.document import Document, is_null, typed_value
from launcher.spec.model import CHIEF_JOBS, SCRIPT_JOBS, Spec

_TEXT_SECTIONS = ("env", "task_env")
_STR, _MAP = "tag:yaml.org,2002:str", "tag:yaml.org,2002:map"


def apply(document: Document, override: str) -> None:
    key, equals, text = override.partition("=")
    path = _path(key.strip())
    if not (equals and all(path)):
        raise InputError(f"--set {override}: write KEY=VALUE, such as cluster.worker=4 or env.RATE=0.1")
    label = f"--set {key}"
    if path[-2:-1] and path[-2] in _TEXT_SECTIONS and path[:-1] != ["cluster", path[-2]]:
        value: yaml.Node = yaml.ScalarNode(_STR, text)  # As typed, whatever YAML would make of it.
    else:
        value = typed_value(text if text.strip() else "null", label)
    if path[0] == "cluster" and path[1:]:
        _check_job(document, path[1], label)
    document.root = _with(document, document.root, path, document.label(value, label), label, [])


def count(spec: Spec, workers: int) -> str:
    """The `--set` that `-n` stands for when a spec is given too."""
    counted = {name: job.tasks for name, job in spec.cluster.items() if isinstance(job.tasks, int)}
    if len(counted) > 1:  # There can be only one chief, so its count is no choice.
        counted = {name: tasks for name, tasks in counted.items() if name not in CHIEF_JOBS}
    if len(counted) == 1:
        return f"cluster.{next(iter(counted))}={workers}"
    if not counted:
        raise InputError(
            "-n changes a count, and the spec lists its hosts. Use --set 'cluster.JOB=[HOST, …]'."
        )
    example = "worker" if "worker" in counted else next(iter(counted))
    raise InputError(f"-n could mean {' or '.join(counted)}. Say which: --set cluster.{example}={workers}")


def _path(key: str) -> list[str]:
    """Splits a key at its dots, except those inside the name of a variable or a host."""
    parts = key.split(".")
    if parts[0] == "hosts" and len(parts) > 3:
        return [parts[0], ".".join(parts[1:-1]), parts[-1]]
    depth = 2 * (parts[0] == "cluster")
    if len(parts) > depth + 1 and parts[depth] in _TEXT_SECTIONS:
        return [*parts[: depth + 1], ".".join(parts[depth + 1 :])]
    return parts


def _check_job(document: Document, name: str, label: str) -> None:
    """Refuses a mistyped job name, which would add a job of servers."""
    cluster = document.entries(document.root, "").get("cluster")
    jobs = list(document.entries(cluster[1], "cluster")) if cluster else []
    if name not in (*jobs, *SCRIPT_JOBS) and (near := difflib.get_close_matches(name, jobs, 1, 0.75)):
        raise InputError(f"{label}: the spec has no job '{name}'; did you mean '{near[0]}'?")


def _with(
    document: Document,
    node: yaml.Node | None,
    path: list[str],
    value: yaml.Node,
    label: str,
    above: list[str],
) -> yaml.Node:
    """A copy of the node with the value at `path`. It is copied because an alias may share it."""
    is_job = len(above) == 2 and above[0] == "cluster"
    is_long = is_job and isinstance(node, yaml.MappingNode) and "tasks" in document.entries(node, "")
    if not path:  # A new count or list leaves the job's other keys as they are.
        keeps_keys = is_long and not isinstance(value, yaml.MappingNode)
        return _with(document, node, ["tasks"], value, label, above) if keeps_keys else value
    entries = {}
    if node and is_job and not is_long:
        entries["tasks"] = document.label(yaml.ScalarNode(_STR, "tasks"), label), node
    elif isinstance(node, yaml.MappingNode):
        entries = document.entries(node, ".".join(above))
    elif node and not is_null(node):
        raise InputError(f"{label}: {'.'.join(above) or 'the spec'} has no keys below it; set it as a whole")
    name, rest = path[0], path[1:]
    if is_null(value) and not rest:
        if name not in entries and above == ["cluster"]:
            raise InputError(f"{label}: the spec has no such job to remove")
        if name in entries:
            del entries[name]
            return _mapping(document, entries, label)
    inner = _with(document, entries[name][1] if name in entries else None, rest, value, label, [*above, name])
    entries[name] = document.label(yaml.ScalarNode(_STR, name), label), inner
    return _mapping(document, entries, label)


def _mapping(document: Document, entries: dict[str, tuple[yaml.Node, yaml.Node]], label: str) -> yaml.Node:
    return document.label(yaml.MappingNode(_MAP, list(entries.values())), label)
