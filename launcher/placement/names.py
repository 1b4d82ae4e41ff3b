"""Which of a placement's names an op or a variable goes by."""

from collections import defaultdict
from collections.abc import Iterable


class Names:
    """A name is one scope or several in a row, anywhere in a path. The innermost wins, then the longest."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_end: dict[str, list[list[str]]] = defaultdict(list)
        for name in sorted(names, key=len, reverse=True):
            self._by_end[name.rpartition("/")[2]].append(name.split("/"))
        self._known: dict[str, list[str]] = {}

    def best(self, path: str) -> str | None:
        return next(iter(self.all(path)), None)

    def all(self, path: str) -> list[str]:
        if path not in self._known:
            parts = path.split("/")
            self._known[path] = [
                "/".join(name)
                for end in range(len(parts), 0, -1)
                for name in self._by_end.get(parts[end - 1], ())
                if parts[max(0, end - len(name)) : end] == name
            ]
        return self._known[path]


def with_own(scope: str, name: str) -> str:
    """A variable's path: where it is first used, and what its own name adds to that."""
    parts = scope.split("/") if scope else []
    *outer, last = name.split("/")
    return "/".join([*parts, *(each for each in outer if each not in parts), last])
