"""What the default tracing costs a loop of small steps, and what a million steps cost the launcher."""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measure import HERE, IMPORT, LAUNCH, Command, median_seconds, scratch, spec, verdict

LOOP, MILLION = HERE / "workloads" / "step_loop.py", HERE / "workloads" / "million_steps.py"
TURNS, STEPS_A_TURN = 100, 100
COPIES = 3  # Two copies of one command differ by a few percent, as much as the target allows.


class Loop:
    """These take short turns, so that all meet the same drift in the machine's speed.

    Each is frozen outside its turn, with its launcher, so that it pays for its own background work.
    """

    def __init__(self, command: Command) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0
        )
        assert self._process.stdout and self._process.stdout.readline() == b"ready\n"
        root = psutil.Process(self._process.pid)
        self._family = [root, *root.children(recursive=True)]
        self.turns_ms: list[float] = []
        self._freeze()

    def take_turn(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._thaw()
        self._process.stdin.write(b"%d\n" % STEPS_A_TURN)
        self.turns_ms.append(float(self._process.stdout.readline()))
        self._freeze()

    def end(self) -> None:
        self._thaw()
        self._process.communicate()

    def _freeze(self) -> None:
        for process in self._family:
            process.suspend()

    def _thaw(self) -> None:
        for process in reversed(self._family):
            process.resume()


def compare_loops(kind: str) -> None:
    two = spec("two", "cluster: {local: 2}")
    commands: dict[str, Command] = {
        "launch": [LAUNCH, two, LOOP, kind],
        "no launcher": [sys.executable, HERE / "by_hand.py", "local", "2", LOOP, kind],
        # launch also sets the tasks' threads, which could hide what tracing costs.
        "--trace off": [LAUNCH, "--trace=off", two, LOOP, kind],
    }
    copies = {name: [Loop(command) for _ in range(COPIES)] for name, command in commands.items()}
    loops, dice = [loop for same in copies.values() for loop in same], random.Random(0)
    try:
        for _ in range(TURNS):
            for loop in dice.sample(loops, len(loops)):
                loop.take_turn()
    finally:
        for loop in loops:
            loop.end()
    step_ms = {}
    for name, same in copies.items():
        means = [statistics.mean(loop.turns_ms) / STEPS_A_TURN for loop in same]
        print(f"{kind}, {name}:", ", ".join(f"{ms:.3f}" for ms in means), "ms")
        step_ms[name] = statistics.mean(means)
    for peer in list(commands)[1:]:
        verdict(f"{kind} loop: launch / {peer}", step_ms["launch"] / step_ms[peer], at_most=1.03)


def million_steps() -> None:
    command: Command = [LAUNCH, "--out", "million", spec("one", "cluster: {worker: 1}"), MILLION, "1000000"]
    resident_mb = []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            resident_mb.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            time.sleep(0.5)
    assert process.returncode == 0
    early_mb, peak_mb = resident_mb[len(resident_mb) // 5], max(resident_mb)
    print(f"the launcher held {early_mb:.0f} MB after a fifth of the run, and {peak_mb:.0f} MB at most")
    verdict("a million steps: peak memory / after a fifth", peak_mb / early_mb, at_most=1.1)
    folder_mb = sum(path.stat().st_size for path in Path("million").rglob("*")) / 1e6
    verdict("a million steps: MB in the run folder", folder_mb, at_most=50)
    seconds = median_seconds({"import": IMPORT, "report": [LAUNCH, "report", "million"]}, rounds=3)
    verdict("a million steps: launch report / import", seconds["report"] / seconds["import"], at_most=1)


with scratch():
    for name in sys.argv[1:] or ["session", "function", "million"]:
        million_steps() if name == "million" else compare_loops(name)
