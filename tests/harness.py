"""Running the real command, and watching what it starts."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PROGRAMS, JOBS, SPECS = ROOT / "tests" / "programs", ROOT / "jobs", ROOT / "cluster_specs"
LAUNCH = str(Path(sys.executable).with_name("launch"))

# A job that keeps every task busy until it is stopped.
ENDLESS = """
    import tensorflow as tf
    import launcher

    with tf.Graph().as_default(), launcher.session() as session:
        parts = []
        for device in launcher.devices():
            with tf.device(device):
                parts.append(tf.reduce_sum(tf.random.uniform([100])))
        total = tf.add_n(parts)
        session.run(total)
        print("running")
        while True:
            session.run(total)
"""


def wait_for(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)
    return result


class Run:
    def __init__(self, workspace, command, folder, **options):
        self.folder = folder
        self._stdout, self._stderr = (workspace.path / f"{folder.name}.{name}" for name in ("out", "err"))
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            options = {
                "stdin": subprocess.DEVNULL,
                "stdout": stdout,
                "stderr": stderr,
                "cwd": workspace.path,
            } | options
            options["env"] = workspace.env | options.get("env", {})
            self.process = subprocess.Popen(list(map(str, command)), **options)

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def events(self, kind):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line.startswith(f'{{"kind":"{kind}"')]

    def pid(self, task):
        return wait_for(lambda: [event["pid"] for event in self.events("started") if event["task"] == task])[
            -1
        ]

    def log(self, name):
        return (self.folder / "logs" / f"{name}.log").read_text(errors="replace")

    def until(self, text, count=1):
        def has_said_it():
            has_ended = self.process.poll() is not None
            found = (self.stdout + self.stderr).count(text) >= count
            assert found or not has_ended, f"ended without saying {text!r}:\n{self.stderr}"
            return found

        wait_for(has_said_it)
        return self

    def ends(self, code=0, within=200):
        try:
            self.process.wait(within)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {within} s:\n{self.stderr[-5000:]}") from None
        assert self.process.returncode == code, f"exit {self.process.returncode}:\n{self.stderr[-5000:]}"
        return self


class Workspace:
    def __init__(self, path):
        self.path = path
        self.marker = uuid.uuid4().hex
        self.env = os.environ | {"TEST_MARKER": self.marker}
        self._runs = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        unfinished = [run.process for run in self._runs if run.process.poll() is None]
        for process in unfinished:
            process.kill()
            process.wait()
        try:
            if unfinished:
                wait_for(lambda: not self.processes(), 10)
            assert not [process.cmdline() for process in self.processes()]
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def processes(self):
        """Those that descend from this workspace's commands, however they were orphaned."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("TEST_MARKER") == self.marker]

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, command, **options):
        self._runs.append(Run(self, command, self._next_folder(), **options))
        return self._runs[-1]

    def command(self, *arguments, **options):
        return self.start([LAUNCH, *arguments], **options)

    def launch(self, spec, job, *arguments, flags=(), prefix=(), **options):
        """The spec and the job are each a path or the text of a file. A job may also be a list of words."""
        number = len(self._runs)
        spec = spec if isinstance(spec, Path) else self.write(f"spec{number}.yaml", spec)
        job = self.write(f"job{number}.py", job) if isinstance(job, str) else job
        words = job if isinstance(job, list) else [job]
        return self.start(
            [*prefix, LAUNCH, "--out", self._next_folder(), *flags, spec, *words, *arguments], **options
        )

    def _next_folder(self):
        return self.path / f"run{len(self._runs)}"


def row(rows, **wanted):
    found = [each for each in rows if wanted.items() <= each.items()]
    assert found, f"no row with {wanted} in {rows}"
    return found[0]
