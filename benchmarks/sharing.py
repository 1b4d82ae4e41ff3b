"""What a second worker gains at a fixed global batch, beside PyTorch's DDP. sharing.py [TURNS] [JOB...]

With TEST_HOSTS, the workers are on those two hosts, whose link should be held to 1 Gbit/s.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from measure import HERE, LAUNCH, Command, scratch, spec, verdict
from taking_turns import Contestant, step_times

sys.path.append(str(HERE / "workloads"))
from job_sizes import BATCH

TURNS, JOBS = int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:] or list(BATCH)
CORES = sorted(os.sched_getaffinity(0))[:2]
HOSTS = os.environ.get("TEST_HOSTS", "").split()
KERAS, TORCH = HERE / "workloads" / "ordinary_jobs.py", HERE / "workloads" / "torch_ordinary_jobs.py"
ON_ONE_HOST = {"convnet": 1.85, "photos": 1.8, "text": 1.7}  # and 1.6 for the others
ON_TWO_HOSTS = {"convnet": 1.6, "photos": 1.5, "text": 1.3}
SHARED = "data_parallel: true"
UNEVEN = [] if HOSTS else [each for each in ("convnet", "text") if each in JOBS]


def on_core(core: int) -> dict[str, str]:
    """The hosts may be parts of one machine, and each would pin its task to the first core."""
    path = Path(f"python{core}").resolve()
    path.write_text(f'#!/bin/sh\nexec taskset -c {core} {sys.executable} "$@"\n')
    path.chmod(0o755)
    return {"python": str(path)}


def launch(name: str, workers: int, more: str, *job: str | Path, trace: str = "off") -> Command:
    hosts = {host: on_core(at) for at, host in enumerate(HOSTS[:workers])}
    text = (
        f"cluster: {{worker: {{tasks: {list(hosts) or workers}, threads: 1}}}}\npin: true\nhosts: {hosts}\n"
    )
    return [LAUNCH, *[f"--trace={trace}"] * bool(trace), spec(name, text + more), *job]


def rates(contestants: dict[str, Contestant], job: str) -> dict[str, float]:
    times = step_times(contestants, job, TURNS)
    return {name: BATCH[job] / statistics.mean(each) for name, each in times.items()}


def gain_with_second_core_halved(one: Contestant, two: Contestant, job: str) -> float:
    """A process that never sleeps takes half of that core. The lone process has the other."""
    spinning = ["taskset", "-c", str(CORES[1]), sys.executable, "-c", "while 1: pass"]
    with subprocess.Popen(spinning, start_new_session=True) as rival:
        try:
            one.cores = CORES[:1]
            found = rates({"one": one, "two": two}, job)
        finally:
            one.cores = CORES
            rival.kill()
    return found["two"] / found["one"]


def estimated_gain(job: str) -> float:
    """By the report of a run with the default tracing, and no pauses."""
    with Contestant(launch("two", 2, SHARED, KERAS, trace="")) as traced:
        step_times({"": traced}, job, TURNS)
    return float(json.loads(Path("runs/latest/report.json").read_text())["sharing"]["estimated_speedup"] or 0)


def compare(contestants: dict[str, Contestant], job: str) -> None:
    found = rates(contestants, job)
    ours, ddp = (found[f"{peer}two"] / found[f"{peer}one"] for peer in ("", "PyTorch, "))
    print(f"\n{job}: rows a second: " + "; ".join(f"{name} {rate:.0f}" for name, rate in found.items()))
    if target := ON_TWO_HOSTS.get(job) if HOSTS else ON_ONE_HOST.get(job, 1.6):
        verdict("  gain", ours, at_least=target)
    else:
        print(f"  gain {ours:.2f}")
    verdict(f"  against DDP's gain of {ddp:.2f}", ours / ddp, at_least=1)
    if HOSTS:
        return
    print(f"  two copies that exchange nothing gain {2 * found['each of two copies'] / found['one']:.2f}")
    estimate = estimated_gain(job)
    verdict(f"  the report's {estimate:.2f} is off by", abs(estimate / ours - 1), at_most=0.15)
    if job in UNEVEN:
        uneven = gain_with_second_core_halved(contestants["one"], contestants["two"], job)
        verdict("  gain with one worker at half speed", uneven, at_least=1.35)


with scratch(), contextlib.ExitStack() as running:
    interface = f"env: {{GLOO_SOCKET_IFNAME: {os.environ.get('GLOO_SOCKET_IFNAME', 'lo')}}}"
    everyone = {
        "one": Contestant(launch("one", 1, "", KERAS, "--rewritten")),
        "two": Contestant(launch("two", 2, SHARED, KERAS)),
        "PyTorch, one": Contestant(launch("torch1", 1, "", TORCH)),
        "PyTorch, two": Contestant(launch("torch2", 2, interface, TORCH), scripts=2),
    }
    if not HOSTS:
        everyone["each of two copies"] = Contestant(launch("copies", 2, "", KERAS, "--rewritten"), scripts=2)
    everyone["one"].cores = everyone["PyTorch, one"].cores = CORES  # One core may be the slower for minutes.
    for each in everyone.values():
        running.enter_context(each)
    for name in JOBS:
        compare(everyone, name)
