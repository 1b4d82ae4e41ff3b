"""`launch logs` shows the tasks' output in the order in which it came."""

import os
import re
import select
import subprocess

import pytest
from harness import LAUNCH, wait_for
from hypothesis import given
from hypothesis import strategies as st
from made_up import worker

from launcher import task_logs
from launcher.manage import following
from launcher.records import protocol
from launcher.records.events import AttemptBegan, Planned
from launcher.run_folder import RunFolder
from launcher.task_logs import TaskLogs

TASKS = list(map(worker, range(3)))
SECOND = "=== launch: attempt 2 begins at 1970-01-01 00:01:00 UTC ===\n"


def new_run(path):
    folder = RunFolder.create(path / "run", "job")
    planned = [Planned(task, "script", "localhost", task == TASKS[0]) for task in TASKS]
    folder.event_log.write_bytes(protocol.encode(AttemptBegan(planned)))
    return folder


def shown(folder, task=None):
    parts = []
    following.show(folder, task, False, parts.append)
    return b"".join(parts).decode()


@given(st.lists(st.integers(0, 3), max_size=60), st.sampled_from([40, 10**6]))
def test_lines_keep_their_order_through_rotations_and_resumes(tmp_path_factory, writers, limit):
    folder, lines = new_run(tmp_path_factory.mktemp("logs")), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task_logs, "LOG_LIMIT", limit)
        logs = TaskLogs(folder, lambda _: None)
        for number, writer in enumerate(writers):
            if writer == 3:
                logs = TaskLogs(folder, lambda _: None)
            else:
                logs.write(TASKS[writer], b"<%d>\n" % number)
                lines.append(f"[worker:{writer}] " * bool(writer) + f"<{number}>")
    kept = "".join(path.read_text() for task in TASKS for path in folder.log_parts(task)).split()
    assert shown(folder).splitlines() == [line for line in lines if line.split()[-1] in kept]


def test_an_attempt_is_marked_in_each_file_and_shown_once(tmp_path):
    logs = TaskLogs(folder := new_run(tmp_path), print)
    logs.write(TASKS[0], b"3/10 [==")
    logs.write(TASKS[1], b"killed")
    logs.mark(TASKS, task_logs.attempt_begins(2), 60)
    logs.write(TASKS[1], b"again\n")
    assert shown(folder, "worker:1") == f"killed\n{SECOND}again\n"
    assert shown(folder) == f"3/10 [==\n[worker:1] killed\n{SECOND}[worker:1] again\n"


def test_a_detached_launchers_words_stand_where_it_said_them(tmp_path):
    folder = new_run(tmp_path)
    with folder.log(task_logs.LAUNCHER).open("ab", buffering=0) as own:
        logs = TaskLogs(folder, print)
        for number in (b"1", b"2"):
            own.write(b"launch: %s\n" % number)
            logs.write(TASKS[0], b"script: %s\n" % number)
        own.write(b"the report\n")
    assert shown(folder) == "launch: 1\nscript: 1\nlaunch: 2\nscript: 2\nthe report\n"


@pytest.mark.parametrize("order", [None, b"\0\xff\nworker-1.log 999999\nworker-9.log 1\nworker-0.lo"])
def test_logs_are_whole_with_no_record_of_their_order_or_a_damaged_one(tmp_path, order):
    folder = new_run(tmp_path)
    folder.log(TASKS[0]).write_text("zero\n")
    folder.log(TASKS[1]).write_text("one\n")
    if order:
        folder.log_order.write_bytes(order)
    assert shown(folder) == "[worker:1] one\nzero\n"


def test_a_run_that_restarts_reads_from_top_to_bottom(work):
    job = """
        import json, os, signal, time
        index, attempt = json.loads(os.environ["TF_CONFIG"])["task"]["index"], os.environ["LAUNCH_ATTEMPT"]
        other = f"{os.environ['LAUNCH_RUN_DIR']}/logs/worker-{1 - index}.log"
        for turn in range(index, 4, 2):
            while turn and f"said {attempt}.{turn - 1}\\n" not in open(other).read():
                time.sleep(0.02)
            print(f"said {attempt}.{turn}", flush=True)
        if attempt == "0" and index:
            os.kill(os.getpid(), signal.SIGKILL)
        while "said 1.3" not in open(other).read() and not index:
            time.sleep(0.02)
    """
    run = work.launch("cluster: {worker: {tasks: 2, run: script}}\nrestarts: 1", job).ends()
    said = re.findall(r"said \d\.\d|attempt \d begins", work.command("logs", run.folder).ends().stdout)
    first, second = ([f"said {attempt}.{turn}" for turn in range(4)] for attempt in range(2))
    assert said == [*first, "attempt 2 begins", *second]
    assert re.search(r"said 0.3\n=== launch: attempt 2 begins at .* ===\nsaid 1.1", run.log("worker-1"))


def test_a_full_pipe_that_does_not_block_is_waited_for(tmp_path):
    text = b"x" * 99 + b"\n"
    TaskLogs(folder := new_run(tmp_path), print).write(TASKS[0], text * 20_000)
    near, far = os.pipe()
    os.set_blocking(far, False)
    with subprocess.Popen([LAUNCH, "logs", folder.path], stdout=far) as command, open(near, "rb") as pipe:
        wait_for(lambda: not select.select([], [far], [], 0)[1])
        os.close(far)
        assert pipe.read() == text * 20_000
    assert command.returncode == 0
