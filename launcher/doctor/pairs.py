"""Which links to test, and which of them at the same time. Pure."""

from collections.abc import Sequence

EVERY_PAIR_UP_TO = 6  # hosts
Pair = tuple[str, str]  # the caller, and the host that it calls


def measured(hosts: Sequence[str]) -> list[Pair]:
    """The pairs to measure, both ways. Of many hosts, each gets its two ring neighbours and two far ones."""
    count = len(hosts)
    strides = range(1, count) if count <= EVERY_PAIR_UP_TO else (1, count // 3)
    onward = [(host, hosts[(at + stride) % count]) for stride in strides for at, host in enumerate(hosts)]
    return list(dict.fromkeys([*onward, *(pair[::-1] for pair in onward)]))


def dialled(hosts: Sequence[str], lead: str) -> list[Pair]:
    """The pairs to connect: the measured ones, and all of the lead's, since it talks to every host."""
    star = [pair for host in hosts if host != lead for pair in ((lead, host), (host, lead))]
    return list(dict.fromkeys([*measured(hosts), *star]))


def rounds(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Groups the pairs into rounds of disjoint hosts, so that measurements do not share bandwidth."""
    found: list[tuple[set[str], list[Pair]]] = []
    for pair in pairs:
        if not (free := next((each for each in found if each[0].isdisjoint(pair)), None)):
            found.append(free := (set(), []))
        free[0].update(pair)
        free[1].append(pair)
    return [together for _, together in found]
