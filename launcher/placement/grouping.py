"""Which ops go together. Measuring and applying both use this, so a placement means the same to both."""

from collections.abc import Sequence

from msgspec.structs import replace

from launcher.placement.names import Names
from launcher.records.op_names import kin
from launcher.records.placement import HOME, REST, Node

_SEVERAL = -1


def keys(nodes: Sequence[Node], names: Names, keeps_devices: bool) -> list[str]:
    """Each node's key: the placement's name that it belongs to, or else its own task, HOME or REST."""
    return _Grouping(nodes, names, keeps_devices).keys()


def unplaced(nodes: Sequence[Node]) -> list[Node]:
    return [replace(node, task="", is_fixed=False) for node in nodes]


def leaders(nodes: Sequence[Node]) -> list[int]:
    """For each node, the first node of its colocation group."""
    found = list(range(len(nodes)))

    def leader(at: int) -> int:
        while found[at] != at:
            found[at] = found[found[at]]
            at = found[at]
        return at

    for at, node in enumerate(nodes):
        for other in node.beside:
            first, second = sorted((leader(at), leader(other)))
            found[second] = first
    return list(map(leader, range(len(nodes))))


def after_gradients(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether it belongs to the backward pass or to the updates."""
    found: list[bool] = []
    for node in nodes:
        found.append(node.role == "gradient" or any(found[at] for at, _ in node.inputs))
    return found


def from_weights(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether it is a variable or is computed from variables alone."""
    found: list[bool] = []
    for node in nodes:
        given = [found[at] for at, _ in node.inputs if nodes[at].role != "constant"]
        found.append(node.role == "variable" or (bool(given) and all(given)))
    return found


class _Grouping:
    def __init__(self, nodes: Sequence[Node], names: Names, keeps_devices: bool) -> None:
        self._nodes, self._names, self._keeps_devices = nodes, names, keeps_devices
        self._leaders, self._is_late = leaders(nodes), after_gradients(nodes)
        self._is_weight = from_weights(nodes)
        self._keys: dict[int, str] = {}  # by leader
        self._users: list[list[int]] = [[] for _ in nodes]
        for at, node in enumerate(nodes):
            for giver, _ in node.inputs:
                self._users[giver].append(at)

    def keys(self) -> list[str]:
        """Applies the rules in order. Each leaves alone what an earlier one has decided."""
        nodes = list(enumerate(self._nodes))
        for at, node in nodes:
            self._decide(at, node.task if node.is_fixed else HOME if node.role == "home" else None)
        for at, node in nodes:
            self._decide(at, node.role == "variable" and (self._own(node) or REST))
        for at, node in nodes:
            self._decide(at, self._is_weight[at] and self._of_inputs(node, weights_only=True))
            self._decide(at, not self._is_late[at] and self._own(node))
        for at, node in nodes:
            self._decide(at, not self._is_late[at] and self._of_inputs(node))
        self._decide_backward_pass()
        for at, _ in reversed(nodes):
            self._decide(at, next(filter(None, map(self._key, self._users[at])), None))
        return [self._key(at) or REST for at, _ in nodes]

    def _decide_backward_pass(self) -> None:
        """A gradient stays with its forward op, and an update with its variable."""
        forward = {node.name: at for at, node in enumerate(self._nodes) if not self._is_late[at]}
        updated, of_scope = self._only_variable_updated(), self._keys_of_scopes()
        for at, node in enumerate(self._nodes):
            if not self._is_late[at] or self._key(at):
                continue
            if node.role == "gradient" and node.type != "AddN":
                origin = next((forward[name] for name in kin(node.name) if name in forward), None)
                self._decide(at, origin is not None and self._key(origin))
                self._decide(at, self._names.best(node.path) or self._of_inputs(node, weights_only=True))
            self._decide(at, updated[at] >= 0 and self._key(updated[at]))
            # Many gradients, such as TanhGrad, have only the scope of their forward op.
            beside_forward = node.role == "gradient" and of_scope.get(node.path)
            self._decide(at, self._own(node) or beside_forward or self._of_inputs(node))

    def _keys_of_scopes(self) -> dict[str, str]:
        """The key of each scope whose forward ops all have the same key."""
        found: dict[str, set[str]] = {}
        for at, node in enumerate(self._nodes):
            if node.path and node.role == "forward" and not self._is_late[at] and (key := self._key(at)):
                found.setdefault(node.path, set()).add(key)
        return {path: keys.pop() for path, keys in found.items() if len(keys) == 1}

    def _only_variable_updated(self) -> list[int]:
        held = {self._leaders[at] for at, node in enumerate(self._nodes) if node.role == "variable"}
        found = [_SEVERAL] * len(self._nodes)
        for at in reversed(range(len(self._nodes))):
            ends = {self._leaders[at]} & held or {found[user] for user in self._users[at]}
            found[at] = ends.pop() if len(ends) == 1 else _SEVERAL
        return found

    def _own(self, node: Node) -> str | None:
        return self._names.best(node.path) or (node.task if self._keeps_devices else None)

    def _of_inputs(self, node: Node, weights_only: bool = False) -> str | None:
        """The key of the node's weights, which are costly to fetch, or else of its largest, latest input."""
        best, found = (False, -1, -1), None
        for at, output in node.inputs:
            key, size = self._key(at), self._nodes[at].sizes[output]
            rank = self._is_weight[at] and size > 8, size, at
            if key and key != HOME and self._nodes[at].role != "constant" and rank > best:
                best, found = rank, key
        return found if best[0] or not weights_only else None

    def _key(self, at: int) -> str | None:
        return self._keys.get(self._leaders[at])

    def _decide(self, at: int, key: str | bool | None) -> None:
        if key and isinstance(key, str):
            self._keys.setdefault(self._leaders[at], key)
