"""tracing_cost.py [KIND...]: what the default tracing costs programs that are hard to trace, over a minute.

Each runs beside a copy with `--trace off`, on one core each. They swap cores five times a second.
"""

import contextlib
import os
import subprocess
import sys
import time

import psutil
from measure import HERE, LAUNCH, scratch, spec, verdict

KINDS = [
    "keras_lstm",
    "function_loop",
    "session_loop",
    "function_15000_ops",
    "session_15000_ops",
    "eager",
    "tf_data",
]
SECONDS = 60


def pin(process: subprocess.Popen[str], cpu: int) -> None:
    with contextlib.suppress(psutil.Error, OSError):  # It may be ending.
        root = psutil.Process(process.pid)
        for member in (root, *root.children(recursive=True)):
            for thread in member.threads():
                os.sched_setaffinity(thread.id, {cpu})


def compare(kind: str) -> None:
    job = [spec("one", "cluster: {worker: {tasks: 1, threads: 1}}"), HERE / "workloads" / "hard_to_trace.py"]
    pipe, cpus = subprocess.PIPE, sorted(os.sched_getaffinity(0))[:2]
    pair = [
        subprocess.Popen(
            [LAUNCH, f"--trace={mode}", *job, kind, str(SECONDS)],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for mode in ("sample", "off")
    ]
    for process in pair:
        assert process.stdout and process.stdout.readline()
    for process in pair:
        print(file=process.stdin, flush=True)
    while any(process.poll() is None for process in pair):
        cpus.reverse()
        for process, cpu in zip(pair, cpus, strict=True):
            pin(process, cpu)
        time.sleep(0.2)
    (traced_mb, traced_first_s, traced_s), (plain_mb, first_s, call_s) = (
        map(float, each.stdout.read().split() if each.stdout else ()) for each in pair
    )
    same_work_s = traced_first_s + traced_s * (SECONDS - first_s) / call_s
    verdict(f"{kind}: MB that tracing adds to {plain_mb:.0f}", traced_mb - plain_mb, at_most=300)
    verdict(f"{kind}: time with tracing / without", same_work_s / SECONDS, at_most=1.03)


with scratch():
    for name in sys.argv[1:] or KINDS:
        compare(name)
