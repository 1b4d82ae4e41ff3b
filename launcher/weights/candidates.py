"""The stacks that a file holds, and the choice among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from launcher.weights.layout import Kind, Recurrent, WeightsError

_SEPARATORS = "./_"
_MOST_LISTED = 30


class Candidate(NamedTuple):
    """A stack in a file. It is read only once chosen, so an unsupported one does not block the others."""

    name: str
    kind: Kind
    read: Callable[[], Recurrent]
    follows: str | None = None  # the candidate whose outputs are its inputs
    is_guess: bool = False  # Only its shapes speak for it, so it has to be asked for.


def refused(name: str, kind: Kind, why: WeightsError) -> Candidate:
    def read() -> Recurrent:
        raise why

    return Candidate(name, kind, read)


def choose(candidates: Sequence[Candidate], prefix: str | None, kind: Kind | None) -> Candidate:
    wanted = f"{kind.upper()}" if kind else "LSTM or GRU"
    layers = [each for each in candidates if kind in (None, each.kind)]
    if prefix is None and layers and all(each.is_guess for each in layers):
        raise WeightsError(
            "only shapes say that these may be cells, and a dense layer may have the same. If one is, "
            f"choose it with a prefix: {_listed(layers)}"
        )
    layers = [each for each in layers if prefix is not None or not each.is_guess]
    if not layers:
        others = f"; it has {_listed(candidates)}" if candidates else ""
        raise WeightsError(f"there is no {wanted} in it{others or ' that tf-launch recognises'}")
    stacks = matches = _stacks(layers)
    if prefix is not None:
        exact = [
            each for each in (*stacks, *layers) if each.name.strip(_SEPARATORS) == prefix.strip(_SEPARATORS)
        ]
        matches = exact[:1] or [each for each in stacks if each.name.startswith(prefix)]
    if not matches:
        raise WeightsError(f"no {wanted} in it has the prefix {prefix!r}; use one of: {_listed(stacks)}")
    if len(matches) > 1:
        raise WeightsError(f"it has several candidates; choose one with a prefix: {_listed(matches)}")
    return matches[0]


def _stacks(layers: Sequence[Candidate]) -> list[Candidate]:
    """Joins layers of one kind that feed each other, with no fork, into stacks. Feeders come first."""
    feeders = [layer.follows for layer in layers]
    chains: dict[str, list[Candidate]] = {}
    for layer in layers:
        below = (
            chains.get(layer.follows or "", []) if layer.follows and feeders.count(layer.follows) == 1 else []
        )
        joins = below and below[-1].kind == layer.kind
        chains[layer.name] = [*chains.pop(below[-1].name), layer] if joins else [layer]
    return [_stacked(chain) for chain in chains.values()]


def _stacked(chain: list[Candidate]) -> Candidate:
    def read() -> Recurrent:
        parts = [each.read() for each in chain]
        layers = tuple(layer for part in parts for layer in part.layers)
        return Recurrent(chain[0].kind, layers, tuple(text for part in parts for text in part.assumed))

    return Candidate("+".join(each.name for each in chain), chain[0].kind, read)


def _listed(candidates: Sequence[Candidate]) -> str:
    names = [f"{each.name!r} ({each.kind.upper()})" for each in candidates[:_MOST_LISTED]]
    return ", ".join(names) + (", …" if len(candidates) > _MOST_LISTED else "")
