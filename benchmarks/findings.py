"""findings.py [SEED [FOLDER [WORD...]]]: are planted causes found, and healthy programs left alone?

With FOLDER the runs are kept there. With WORDs, only the programs whose names have one are run.
"""

import json
import subprocess
import sys
from pathlib import Path

from measure import HERE, LAUNCH, scratch, spec, verdict

ONE, TWO, SERVERS = "cluster: {worker: 1}", "cluster: {worker: 2}", "cluster: {local: 2}"
SHARED = "{cluster: {worker: 2}, data_parallel: true}"
SCHEDULED = "cluster: {chief: 1, worker: {tasks: 2, run: server}, ps: {tasks: 1, run: server}}"
REPLICAS = "cluster: {worker: 2, ps: {tasks: 1, run: server}}"
# The spec, the program with its cause and further arguments, and the findings that are true of it.
PLANTED = [
    (ONE, "session slow_input", "input_bound"),
    (SERVERS, "session sleep", "between_steps"),
    (SERVERS, "session growing", "growing_graph"),
    (SERVERS, "session one_task", "one_task"),
    (SERVERS, "session uneven", "busy_task"),
    (ONE, "loop slow_input eager", "input_bound"),
    (ONE, "loop slow_input span", "input_bound"),
    (ONE, "loop slow_input outside", "input_bound"),
    (ONE, "loop slow_input inside", "input_bound"),
    (ONE, "loop sleep span", "between_steps"),
    (ONE, "loop slow_python outside", "between_steps"),
    (ONE, "loop nan inside", "not_a_number"),
    (ONE, "loop python_number outside", "retracing"),
    (ONE, "fit slow_input keras", "input_bound"),
    (ONE, "fit slow_input tf_keras", "input_bound"),
    (ONE, "fit generator keras", "input_bound"),
    (ONE, "fit sleep keras", "between_steps"),
    (ONE, "fit slow_python tf_keras", "between_steps"),
    (ONE, "fit nan keras", "not_a_number"),
    (SHARED, "fit small_batches keras", "communication_bound"),
    (TWO, "mirrored small_batches", "communication_bound"),
    (TWO, "mirrored late_worker", "straggler"),
    (TWO, "mirrored slow_input", "input_bound"),
    (SERVERS, "towers on_coordinator", "work_on_coordinator"),
]
HEALTHY = [
    *((SERVERS, f"session {cause}", "") for cause in ("none", "none", "fed", "one_offs")),
    *((ONE, f"loop none {way}", "") for way in ("eager", "span", "outside", "inside")),
    *((ONE, f"fit {cause} keras", "") for cause in ("none", "arrays", "two_models", "small_batches")),
    *((ONE, f"fit {cause} tf_keras", "") for cause in ("none", "arrays", "two_models", "small_batches")),
    (SHARED, "fit large_batches keras", ""),
    (SHARED, "fit large_batches tf_keras", ""),
    (TWO, "mirrored none", ""),
    (TWO, "mirrored none", ""),
    (SCHEDULED, "scheduled none", ""),
    (SCHEDULED, "scheduled counter", "small_steps?"),  # A bare counter: this one is true if it is made.
    (REPLICAS, "sync_replicas none", ""),
    (SERVERS, "towers none", ""),
]

seed, kept, words = int([*sys.argv, "0"][1]), sys.argv[2:3], sys.argv[3:]
folder = Path(kept[0]).resolve() if kept else Path("runs")
planted = found = false = 0
with scratch():
    for number, (text, name, truth) in enumerate(PLANTED + HEALTHY):
        if words and not any(word in name for word in words):
            continue
        program, cause, *more = name.split()
        run = folder / f"{number}-{name.replace(' ', '-')}"
        job = [str(HERE / "planted" / f"{program}.py"), cause, str(100 * seed + number), *more]
        subprocess.run(
            [LAUNCH, "--out", run, spec("spec", text), *job], capture_output=True, stdin=subprocess.DEVNULL
        )
        report = json.loads((run / "report.json").read_text())
        kinds = {finding["kind"] for finding in report["findings"]}
        kinds |= {report["failure"]["reason"]} if report["failure"] else set()
        planted, found = planted + (number < len(PLANTED)), found + (truth in kinds)
        false += len(wrong := kinds - {truth.rstrip("?")})
        remark = "FALSE" if wrong else "MISSED" if number < len(PLANTED) and not kinds else ""
        shares = ", ".join(
            f"{part} {share:.0%}" for part, share in (report["loop"] or {}).get("shares", {}).items()
        )
        print(f"{name:<28} {' '.join(sorted(kinds)) or '-':<20} {remark:<6} {shares}", flush=True)
verdict(f"causes found, of {planted}", found, at_least=planted)
verdict("false findings", false, at_most=0)
