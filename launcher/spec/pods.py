"""`kubernetes.pod`: a part of a manifest. We check what we merge, and the API server the rest."""

from typing import Any

import yaml

from launcher.spec.document import Document, is_null

NAMES = {"image": r"[^\s-]\S*", "namespace": r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "context": r".+"}
_OURS = {
    "command": "launch starts the task; name its Python with `python`",
    "args": "launch starts the task; a script's arguments go under the spec's own `args`",
    "restartPolicy": "launch restarts tasks itself; use `restarts`",
    "name": "launch names the pods",
    "namespace": "use `kubernetes.namespace`",
    "ownerReferences": "the run owns its pods, so that they go with it",
}


def read(document: Document, node: yaml.Node, key: str) -> dict[str, Any]:
    entries = document.entries(node, key, "tolerations: […]")
    if "metadata" in entries:
        _refuse_ours(
            document, entries["metadata"][1], f"{key}.metadata", "name", "namespace", "ownerReferences"
        )
    for inner, path in [(node, key), *([(entries["spec"][1], f"{key}.spec")] if "spec" in entries else [])]:
        _refuse_ours(document, inner, path, "restartPolicy")
        if containers := document.entries(inner, path).get("containers"):
            _check_containers(document, containers[1], f"{path}.containers")
    return dict(_plain(document, node, key))


def _check_containers(document: Document, node: yaml.Node, key: str) -> None:
    if not isinstance(node, yaml.SequenceNode):
        document.fail(node, key, "expected a list, such as [{volumeMounts: […]}]")
    for container in node.value:
        if not isinstance(container, yaml.MappingNode):
            document.fail(container, key, "expected keys and values, such as `volumeMounts: […]`")
        if not {"name", "image"} <= set(document.entries(container, key)):  # Or it is a sidecar.
            _refuse_ours(document, container, key, "command", "args")


def _refuse_ours(document: Document, node: yaml.Node, key: str, *names: str) -> None:
    for name, (name_node, value) in document.entries(node, key).items():
        if name in names and value.value != "Never":
            document.fail(name_node, f"{key}.{name}", f"remove this: {_OURS[name]}")


def _plain(document: Document, node: yaml.Node, key: str) -> Any:
    if isinstance(node, yaml.MappingNode):
        entries = document.entries(node, key)
        return {name: _plain(document, value, f"{key}.{name}") for name, (_, value) in entries.items()}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(document, item, key) for item in node.value]
    if not node.tag.startswith("tag:yaml.org"):
        document.fail(node, key, "a leading ! makes a YAML tag; put the value in quotes")
    if is_null(node):
        return None
    # These hold only text, and Kubernetes would refuse `value: 1` or `gpu: true`.
    is_text = key.endswith((".value", ".values")) or any(
        f".{section}." in key for section in ("labels", "annotations", "nodeSelector", "matchLabels")
    )
    if is_text or not node.tag.endswith((":int", ":bool")):
        return node.value
    try:
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, KeyError):
        return node.value
