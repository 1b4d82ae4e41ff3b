"""The model as a tree of the user's scopes, and a short name for each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.placement import grouping
from launcher.records.placement import Node

_LEAST_SHARE = 0.02  # of the step, for a scope with no weights
_SMALL_BYTES = 64  # counters and metrics


@dataclass(eq=False)
class Scope:
    path: tuple[str, ...]
    cost: float = 0
    weights: int = 0
    is_variable: bool = False
    inner: dict[str, "Scope"] = field(default_factory=dict)


class Tree:
    def __init__(self, nodes: Sequence[Node], costs: Sequence[float]) -> None:
        self.root = Scope(())
        self._paths: dict[str, list[tuple[str, ...]]] = defaultdict(list)  # by their last part
        leaders, is_late = grouping.leaders(nodes), grouping.after_gradients(nodes)
        is_weight = grouping.from_weights(nodes)  # Such as an optimiser's sums, which go with their variable.
        variables: dict[int, Node] = {}  # The first of each set; the others are the optimiser's.
        for at, node in enumerate(nodes):
            if node.role == "variable":
                variables.setdefault(leaders[at], node)
        for node in variables.values():
            if node.sizes[0] > _SMALL_BYTES:
                *outer, own = self._along(node.path)
                own.is_variable = True
                for scope in (*outer, own):
                    scope.weights += node.sizes[0]
        for at, node in enumerate(nodes):
            if costs[at] and (
                node.role == "gradient" or not (is_late[at] or is_weight[at] or node.role == "home")
            ):
                for scope in self._along(node.path):
                    scope.cost += costs[at]

    def parts(self, scope: Scope) -> list[Scope]:
        """The scopes that a scope can be split into. A layer's kernel and bias stay together."""
        inner = list(scope.inner.values())
        found = [each for each in inner if each.weights or _is_own(each, self.root.cost)]
        largest = max((each.weights for each in found), default=0)
        if all(each.is_variable for each in found if each.weights) and scope.weights and scope.path:
            is_one_layer = sum(each.weights > largest / 4 for each in found) < 2
            return [] if is_one_layer else [each for each in found if each.weights]
        return found

    def name(self, scope: Scope) -> str:
        """The shortest ending of a scope's path that tells it from the other scopes."""
        rivals = [path for path in self._paths[scope.path[-1]] if path != scope.path]
        for length in range(1 + (scope.is_variable and len(scope.path) > 1), len(scope.path)):
            if all(path[-length:] != scope.path[-length:] for path in rivals):
                return "/".join(scope.path[-length:])
        return "/".join(scope.path)

    def _along(self, path: str) -> list[Scope]:
        found = [self.root]
        for part in filter(None, path.split("/")):
            if part not in (outer := found[-1]).inner:
                outer.inner[part] = Scope((*outer.path, part))
                self._paths[part].append(outer.inner[part].path)
            found.append(outer.inner[part])
        return found


def _is_own(scope: Scope, total: float) -> bool:
    """Whether a scope is costly and the user's own. TensorFlow's helpers make some, often capitalised."""
    name = scope.path[-1]
    is_helper = (
        not name[:1].islower() or name.rstrip("_0123456789") in ("while", "cond") or name.endswith("_grad")
    )
    return scope.cost >= _LEAST_SHARE * total and not is_helper
