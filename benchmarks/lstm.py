"""A training step of two LSTM layers on two tasks, beside Keras and PyTorch on the same two cores.

With `small` or `large` it runs that shape alone, and with `torch` the large one beside PyTorch alone.
"""

import json
import os
import statistics
import sys
from pathlib import Path

from measure import HERE, LAUNCH, output, scratch, spec, verdict

ROUNDS = 5
GIGAFLOP = 11 * 2 * 2048 * 512 * 2048 / 1e9  # Of the large step: 11 equal products.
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


def compare(title: str, shape: list[str], targets: dict[str, float]) -> dict[str, float]:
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
    return {name: statistics.median(found) for name, found in times.items()}


def show_shares(steps_ms: dict[str, float]) -> None:
    os.sched_setaffinity(0, CORES[:1])
    rates = json.loads(output([sys.executable, HERE / "workloads" / "lstm_parts.py"]))
    best = max(rates.values())
    rates |= {
        f"the whole step: {name}": GIGAFLOP / 2 / steps_ms[name] * 1000 for name in ("two tasks", "torch")
    }
    for name, rate in rates.items():
        print(f"{name:<50} {rate:4.0f} GFLOP/s a core, {rate / best:.2f} of the best")


with scratch():
    if sys.argv[1:] != ["small"]:
        targets: dict[str, float] = {"torch": 1, "keras": 2, "one task on one core": 1.5}
        targets = {"torch": 1} if sys.argv[1:] == ["torch"] else targets
        show_shares(compare("512 units", ["512", "512", "32", "64", "30"], targets))
    if sys.argv[1:] in ([], ["small"]):
        compare("8 units", ["8", "1", "8", "1000", "100"], {"torch": 1, "keras": 10})
