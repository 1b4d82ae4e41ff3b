"""A training step of two LSTM layers on two tasks, beside Keras and PyTorch on the same two cores."""

import json
import os
import statistics
import sys
from pathlib import Path

from measure import HERE, LAUNCH, output, scratch, spec, verdict

ROUNDS = 5
CORES = sorted(os.sched_getaffinity(0))[:2]
FLAGS = ("--hidden", "--input-size", "--batch", "--seq-len", "--steps")


def launched(tasks: int, shape: list[str]) -> float:
    os.sched_setaffinity(0, CORES[:tasks])
    flags = [word for pair in zip(FLAGS, shape, strict=True) for word in pair]
    output(
        [
            LAUNCH,
            spec("spec", f"cluster: {{local: {tasks}}}"),
            HERE.parent / "jobs" / "stacked_lstm.py",
            *flags,
        ]
    )
    steps = json.loads(Path("runs/latest/report.json").read_text())["steps"]
    return float(next(step["p50_ms"] for step in steps if step["name"] == "step"))


def peer(name: str, shape: list[str]) -> float:
    os.sched_setaffinity(0, CORES)
    return float(output([sys.executable, HERE / "workloads" / "peer_lstm.py", name, *shape]))


def compare(title: str, shape: list[str], targets: dict[str, float]) -> None:
    times: dict[str, list[float]] = {name: [] for name in ("two tasks", *targets)}
    for _ in range(ROUNDS):
        for name, found in times.items():
            tasks = {"two tasks": 2, "one task on one core": 1}.get(name)
            found.append(launched(tasks, shape) if tasks else peer(name, shape))
    for name, found in times.items():
        print(f"{title}, {name}: {', '.join(f'{ms:.1f}' for ms in found)} ms")
    for name, target in targets.items():
        ratio = statistics.median(times[name]) / statistics.median(times["two tasks"])
        verdict(f"{title}: {name} / two tasks", ratio, at_least=target)


with scratch():
    if sys.argv[1:] != ["small"]:
        compare(
            "512 units",
            ["512", "512", "32", "64", "40"],
            {"torch": 1, "keras": 2, "one task on one core": 1.5},
        )
    if sys.argv[1:] != ["large"]:
        compare("8 units", ["8", "1", "8", "1000", "100"], {"torch": 1, "keras": 10})
