"""Start a cluster, run one small step and exit, beside an import and an interpreter per server."""

import subprocess
import sys

from measure import HERE, IMPORT, LAUNCH, Command, median_seconds, scratch, spec, tree_pss_mb, verdict

JOB = HERE / "workloads" / "one_step.py"


def launched(count: int) -> Command:
    return [LAUNCH, spec(f"local{count}", f"cluster: {{local: {count}}}"), JOB]


def by_hand(count: int) -> Command:
    return [sys.executable, HERE / "by_hand.py", "local", str(count), JOB]


def memory_mb(name: str, command: Command) -> float:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, "--hold"], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout and process.stdout.readline(), f"{name} failed"
        megabytes = tree_pss_mb(process.pid)
        process.communicate(b"\n")
    print(f"{name:<44} {megabytes:6.0f} MB PSS")
    return megabytes


with scratch():
    commands = {f"{count} tasks": launched(count) for count in (4, 16, 64)}
    quick = {"--help": [LAUNCH, "--help"], "check": [LAUNCH, "check", "local4.yaml"]}
    seconds = median_seconds({"import": IMPORT, **commands, **quick}, rounds=5)
    seconds |= median_seconds({"4 tasks by hand": by_hand(4)}, rounds=1)
    memory = {
        name: memory_mb(name, command) for name, command in (commands | {"16 by hand": by_hand(16)}).items()
    }

verdict("4 tasks / import", seconds["4 tasks"] / seconds["import"], at_most=1.5)
verdict("16 tasks / import", seconds["16 tasks"] / seconds["import"], at_most=2.2)
verdict(
    "16 tasks / an interpreter per server, memory", memory["16 tasks"] / memory["16 by hand"], at_most=0.5
)
verdict("64 tasks / 16 tasks, time", seconds["64 tasks"] / seconds["16 tasks"], at_most=4)
verdict("64 tasks / 16 tasks, memory", memory["64 tasks"] / memory["16 tasks"], at_most=4)
for name in quick:
    verdict(f"{name} / import", seconds[name] / seconds["import"], at_most=0.1)
