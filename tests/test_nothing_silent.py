"""Nothing ends without a word, and nothing ends for the wrong reason."""

import os
import signal

import pytest


def test_a_worker_that_outlasts_the_chief_is_named(work):
    job = """
        import os, time
        time.sleep(100 * ('"type": "chief"' not in os.environ["TF_CONFIG"]))
    """
    spec = "cluster: {chief: 1, worker: 1, ps: 1, evaluator: {tasks: 1, wait: false}}"
    run = work.launch(spec, job).ends()
    (notice,) = run.report["notices"]
    assert "so /job:worker/task:0 will be stopped unfinished" in notice
    assert "`wait: true`" in run.stderr


@pytest.mark.parametrize("receiver", ["launcher", "first process of the host", "every process of the host"])
def test_a_user_signal_reaches_each_script_once_and_the_run_goes_on(work, receiver):
    job = """
        import os, signal, time
        heard = []
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: heard.append(number))
        print("ready")
        while len(heard) < 2:
            time.sleep(0.05)
        time.sleep(1)
        print("heard", *sorted(heard))
    """
    run = work.launch("cluster: {worker: 2}", job).until("ready\n", 2)
    family = [each for each in work.processes() if each.pid != run.process.pid]
    first = [each.pid for each in family if each.ppid() == run.process.pid]
    pids = {"l": [run.process.pid], "f": first, "e": [each.pid for each in family]}[receiver[0]]
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        for pid in pids:
            os.kill(pid, number)
    run.ends()
    assert (run.stdout + run.stderr).count(f"heard {signal.SIGUSR1:d} {signal.SIGUSR2:d}\n") == 2


@pytest.mark.parametrize("up_to", [1024, 100_000])
def test_a_script_may_close_every_descriptor(work, up_to):
    job = f"""
        import os, time, launcher
        os.closerange(3, {up_to})
        with open("own.txt", "w") as file, launcher.span("step"):
            time.sleep(0.5)
            file.write("mine")
    """
    run = work.launch("cluster: {worker: 1}", job).ends()
    assert (work.path / "own.txt").read_text() == "mine"
    assert len(run.report["steps"]) == (up_to == 1024)


def test_an_error_of_the_scripts_own_while_a_later_attempt_starts_restarts_nothing(work):
    work.write("settings.py", "import os; assert os.environ['LAUNCH_ATTEMPT'] == '0'")
    job = """
        import settings, time
        import tensorflow
        print("running")
        time.sleep(100)
    """
    run = work.launch("{cluster: {local: 1}, restarts: 3}", job).until("running")
    os.kill(run.pid("coordinator"), signal.SIGKILL)
    assert run.ends(1).report["attempts"] == 2


def test_an_error_is_not_hidden_by_a_collective_in_finally(work):
    job = """
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        total = tf.function(lambda x: strategy.reduce("SUM", strategy.run(lambda: x + 0.0), axis=None))
        try:
            for number in range(6):
                if (strategy.cluster_resolver.task_id, number) == (1, 3):
                    raise KeyError("the real bug")
                total(tf.ones([4]))
        finally:
            total(tf.ones([]))
    """
    failure = work.launch("cluster: {worker: 2}", job).ends(1).report["failure"]
    assert (failure["task"], failure["reason"]) == ("/job:worker/task:1", "raised KeyError: 'the real bug'")
