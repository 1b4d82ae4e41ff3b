"""Many launches, several at once, each with a seeded random fault at a random moment."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from measure import HERE, LAUNCH, scratch

TASK_FAULTS = ["SIGKILL", "SIGSEGV", "SIGSTOP", "raise"]
LAUNCHER_FAULTS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"]
PROBLEMS = ["hangs", "orphans", "wrong culprits", "unreadable reports"]
HANG_S = 60


def pid_of(folder: Path, task: str | None) -> int:
    """Waits until the task exists; for None, until the run does."""
    deadline = time.monotonic() + 2 * HANG_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            for event in map(json.loads, (folder / "run" / "events.jsonl").read_text().split("\n")[:-1]):
                if task is None or (event["kind"], event.get("task")) == ("started", task):
                    return int(event.get("pid", 0))
        time.sleep(0.02)
    raise subprocess.TimeoutExpired("starting", 2 * HANG_S)


def survivors(folder: Path) -> list[psutil.Process]:
    return [
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get("SOAK") == str(folder)
    ]


def trial(seed: int) -> list[str]:
    dice, folder = random.Random(seed), Path(str(seed)).absolute()
    job = dice.choice(["local", "worker"])
    tasks = [f"/job:{job}/task:{index}" for index in range(3)] + ["coordinator"] * (job == "local")
    victim = dice.choice(tasks) if dice.random() < 0.65 else None
    fault = dice.choice(TASK_FAULTS if victim else LAUNCHER_FAULTS)
    if fault == "raise" and job == "local":
        victim = "coordinator"
    folder.mkdir()
    (folder / "spec.yaml").write_text(f"cluster: {{{job}: 3}}\nfreeze_timeout: 5\ngrace_period: 2")
    command = [LAUNCH, "--out", "run", "spec.yaml", str(HERE / "workloads" / "busy.py")]
    with open(folder / "said", "wb") as said:
        env = os.environ | {"SOAK": str(folder)}
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=said, stderr=said
        )
    problems = []
    try:
        pid = pid_of(folder, victim) or process.pid
        time.sleep(dice.uniform(0, 4 if victim else 12))
        if fault == "raise":
            (folder / "raise").write_text(str(victim))
        else:
            os.kill(pid, signal.Signals[fault])
        process.wait(HANG_S)
    except subprocess.TimeoutExpired:
        problems.append("hangs")
        process.kill()
    for orphan in psutil.wait_procs(survivors(folder), 5)[1]:
        with contextlib.suppress(psutil.Error):
            if orphan.status() != psutil.STATUS_ZOMBIE:
                problems.append("orphans")
                orphan.kill()
    if (victim, fault) == (None, "SIGKILL"):
        subprocess.run([LAUNCH, "report", folder / "run"], capture_output=True)
        expected = -signal.SIGKILL.value
    else:
        expected = (1 if fault == "raise" else 69) if victim else 128 + signal.Signals[fault]
    try:
        failure = json.loads((folder / "run" / "report.json").read_text())["failure"]
        if (process.wait(), failure and failure["task"]) != (expected, victim):
            problems.append("wrong culprits")
    except (OSError, ValueError):
        problems.append("unreadable reports")
    print(
        f"seed {seed}: {fault} in {victim or 'the launcher'} of {job}: {', '.join(problems) or 'ok'}",
        flush=True,
    )
    if problems:
        print(f"exit {process.returncode}", (folder / "said").read_text(errors="replace")[-2000:])
    return problems


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=100)
parser.add_argument("--at-once", type=int, default=3)
parser.add_argument("--seed", type=int, default=0, help="of the first run; each next run adds 1")
args = parser.parse_args()
with scratch(), ThreadPoolExecutor(args.at_once) as pool:
    found = Counter(
        each for problems in pool.map(trial, range(args.seed, args.seed + args.runs)) for each in problems
    )
print(f"{args.runs} runs:", ", ".join(f"{found[problem]} {problem}" for problem in PROBLEMS))
sys.exit(bool(found))
