"""Start-up over ssh and Slurm, beside importing TensorFlow on both hosts at once. Needs TEST_HOSTS."""

import os
import shlex
import shutil

from measure import HERE, IMPORT, LAUNCH, Command, median_seconds, scratch, spec, verdict

first, second = os.environ["TEST_HOSTS"].split()[:2]
STEP, EMPTY = HERE / "workloads" / "one_step.py", "only_import.py"
imports = " & ".join(shlex.join(["ssh", host, shlex.join(IMPORT)]) for host in (first, second))

with scratch() as folder:
    (folder / EMPTY).write_text("import tensorflow")
    commands: dict[str, Command] = {
        "ssh, a script on each": [LAUNCH, spec("a", f"cluster: {{worker: [{first}, {second}]}}"), EMPTY],
        "ssh, servers here and on one host": [
            LAUNCH,
            spec("b", f"cluster: {{local: [localhost, {first}]}}"),
            STEP,
        ],
        "ssh, servers on both, coordinator here": [
            LAUNCH,
            spec("c", f"cluster: {{local: [{first}, {second}]}}"),
            STEP,
        ],
    }
    if shutil.which("salloc"):
        slurm = spec("d", "{cluster: {local: 2}, backend: slurm, slurm: {nodes: 2}}")
        commands["Slurm, servers on both, coordinator here"] = [LAUNCH, slurm, STEP]
    seconds = median_seconds({"two imports": ["sh", "-c", f"{imports}; wait"], **commands}, rounds=5)
for name in commands:
    verdict(f"{name} / two imports", seconds[name] / seconds["two imports"], at_most=1.5)
