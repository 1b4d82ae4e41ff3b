"""Why no placement was faster than the script as it is."""

from dataclasses import replace

from launcher.placement.measurement import Timing
from launcher.placement.planner import Candidate, Planner
from launcher.placement.simulator import Wire
from launcher.text import duration

_WORTHWHILE = 1.2


def for_no_gain(
    planner: Planner, candidates: list[Candidate], whole: Candidate, original: Timing, alone: Timing | None
) -> str:
    """The reason, in words. The simulator finds the bottleneck by removing each one in turn."""
    cluster, split = planner.cluster, [each.step_us for each in candidates if each.is_split]
    free = replace(cluster, wires=[[Wire(0, 0, 0, 0) for _ in row] for row in cluster.wires])
    apart = replace(free, pools=list(range(len(cluster.pools))), lanes=[1] * len(cluster.pools))
    if cluster.servers == 1:
        return "the spec has only one task"
    if planner.fixed_share(whole) > 0.4:
        return f"much of a step of {duration(original.step_us / 1000)} is the call itself, and its input"
    if not split:
        return "the step is one group. Put its parts in layers or name scopes of their own"
    if planner.best_gain(apart) < _WORTHWHILE:
        return "the step is a chain in which each part waits for the one before, so little can overlap"
    if planner.best_gain(free) < _WORTHWHILE:
        return "the tasks share their host's cores, and one task uses them all. Try more hosts"
    if alone and alone.step_us > _WORTHWHILE * original.step_us:
        return "the script already runs its parts side by side, on all its host's cores or on its own tasks"
    if min(split) * _WORTHWHILE < original.step_us:
        return "the gain that was predicted did not come. Other programs may be using the same cores"
    return "what its parts send each other costs about as much as running them side by side saves"
