"""Which GPUs each task of a host sees. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.errors import InputError
from launcher.records.protocol import Hello

VISIBLE, GROWTH = "CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"


class Request(NamedTuple):
    gpus: int | None
    env: Mapping[str, str]  # all the variables that the spec sets for the task
    has_own_list: bool  # It has its own CUDA_VISIBLE_DEVICES, apart from the one of all jobs.
    shares_training: bool


def variables(requests: Mapping[str, Request], host: Hello) -> dict[str, dict[str, str]]:
    """The GPU variables to set in each task's environment."""
    pools = {name: _pool(request, host) for name, request in requests.items()}
    if any(request.gpus for request in requests.values()):
        assigned = _as_asked(requests, pools, host)
    else:
        assigned = _evenly([name for name, request in requests.items() if request.shares_training], pools)
        assigned |= {name: [] for name, request in requests.items() if request.gpus == 0}
    seen = {name: assigned.get(name, pools[name] or []) for name in requests}
    users = Counter(gpu for gpus in seen.values() for gpu in gpus)
    result: dict[str, dict[str, str]] = {}
    for name, request in requests.items():
        result[name] = {VISIBLE: ",".join(assigned[name])} if name in assigned else {}
        # Without growth, the first task to start would take all of the GPU's memory.
        if any(users[gpu] > 1 for gpu in seen[name]) and GROWTH not in {**host.env, **request.env}:
            result[name][GROWTH] = "true"
    return result


def _pool(request: Request, host: Hello) -> list[str] | None:
    """The GPUs that a task may be given, or None if nothing is known of the host's."""
    if request.gpus == 0:
        return []
    if (allowed := {**host.env, **request.env}.get(VISIBLE)) is None:
        return host.gpus or None
    listed = [gpu.strip() for gpu in allowed.split(",")]
    return listed[: next((at for at, gpu in enumerate(listed) if gpu in ("", "-1", "NoDevFiles")), None)]


def _as_asked(
    requests: Mapping[str, Request], pools: Mapping[str, list[str] | None], host: Hello
) -> dict[str, list[str]]:
    """Gives each task its `gpus`. The other tasks then see none, since they would fill their memory."""
    assigned: dict[str, list[str]] = {}
    needed = sum(request.gpus or 0 for request in requests.values())
    for name in sorted(requests, key=lambda name: not requests[name].has_own_list):
        request, pool = requests[name], pools[name]
        if request.gpus is None and request.has_own_list:
            continue
        pool = list(map(str, range(needed))) if pool is None else pool
        taken = {gpu for gpus in assigned.values() for gpu in gpus}
        assigned[name] = [gpu for gpu in pool if gpu not in taken][: request.gpus or 0]
        if len(assigned[name]) < (request.gpus or 0):
            has = f"{VISIBLE} allows" if VISIBLE in {**host.env, **request.env} else "it has"
            rivals = sum(requests[each].gpus or 0 for each in requests if set(pools[each] or ()) & set(pool))
            raise InputError(
                f"the tasks on {host.hostname} ask for {rivals or needed} GPUs, but {has} {len(pool)}; "
                "lower `gpus` or allow more"
            )
    return assigned


def _evenly(workers: Sequence[str], pools: Mapping[str, list[str] | None]) -> dict[str, list[str]]:
    assigned = {}
    for name in workers:
        if pool := pools[name]:
            rivals = [each for each in workers if pools[each] == pool]
            share = max(1, len(pool) // len(rivals))  # Strategies need the same number on each worker.
            first = rivals.index(name) * share % len(pool)
            assigned[name] = pool[first : first + share]
    return assigned
