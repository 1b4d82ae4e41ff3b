"""What only Slurm has: its queue, its signals and requeueing."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import ENDLESS, JOBS, LAUNCH, ROOT, SPECS, wait_for
from once_programs import assert_alike, script
from two_hosts import FIRST, ON_HOSTS, SECOND, needs_slurm, say, spec

pytestmark = ON_HOSTS
CHECKPOINTING = """
    import signal, sys, time
    def checkpoint(*_):
        print("saving")
        time.sleep(2)
        sys.exit(print("saved"))
    signal.signal(signal.SIGTERM, checkpoint)
    print("running")
    time.sleep(1000)
"""


@needs_slurm
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_place_in_the_queue_is_shown_and_given_up(work, number):
    hog = say("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 100")
    try:
        wait_for(lambda: say("squeue", "--noheader", "--states=RUNNING"))
        run = work.launch(spec("slurm", "local"), ENDLESS).until("is number 1 in the queue")
        run.process.send_signal(number)
        run.ends(130 if number == signal.SIGINT else -9, within=5)
        wait_for(lambda: say("squeue", "--noheader", "--format=%i") == hog, 5)
        wait_for(lambda: not work.processes(), 5)  # salloc ends a moment after its job.
    finally:
        say("scancel", hog)


@needs_slurm
def test_an_impossible_request_is_refused_in_slurms_words(work):
    run = work.launch("{cluster: {local: 1}, backend: slurm, slurm: {partition: nonesuch}}", "").ends(69)
    assert "invalid partition" in run.stderr.lower()


@needs_slurm
def test_the_time_limit_gives_scripts_their_grace_period(work):
    run = work.launch(spec("slurm", "worker"), CHECKPOINTING).until("running", 2)
    say("scontrol", "update", f"JobId={say('squeue', '--noheader', '--me', '--format=%i')}", "EndTime=now+1")
    assert run.ends(143, within=90).report["status"] == "interrupted"
    assert all(run.log(name).endswith("saving\nsaved\n") for name in ("worker-0", "worker-1"))


@needs_slurm
@pytest.mark.exhaustive
def test_a_fit_that_meets_the_time_limit_goes_on_from_its_very_step(work):
    job = script("""
        def count(batch, logs):
            print("step", model.optimizer.iterations.numpy(), file=sys.stderr, flush=True)
            time.sleep(os.environ.get("LAUNCH_ATTEMPT") == "0")
        model = made(keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.1), rate=0.01)
        counting = keras.callbacks.LambdaCallback(on_train_batch_end=count)
        history = model.fit(X, Y, 8, 50, 0, [counting], shuffle=False).history
        tell(**history, kernel=model.get_weights()[0])
    """)
    plain = work.start([sys.executable, path := work.write("job.py", job)])
    run = work.launch(spec("slurm", "worker", "data_parallel: true"), path).until("step 2")
    say("scontrol", "update", f"JobId={say('squeue', '--noheader', '--me', '--format=%i')}", "EndTime=now+1")
    run.ends(143, within=90)
    resumed = assert_alike(plain, work.command("--resume", run.folder))
    steps = re.findall(r"^step (\d+)$", run.stderr + resumed.stderr, re.MULTILINE)
    assert list(map(int, steps)) == list(range(1, 151))


@needs_slurm
def test_scancel_of_the_sbatch_example_lets_the_job_checkpoint_through_its_servers(work):
    (work.path / "cluster_specs").symlink_to(SPECS)
    env = {"PATH": f"{Path(LAUNCH).parent}:{os.environ['PATH']}"}
    command = [
        "sbatch",
        "--parsable",
        ROOT / "cluster_specs/slurm.sbatch",
        JOBS / "char_lstm.py",
        "--steps=99999",
    ]
    job = work.start(command, env=env).ends().stdout.strip()
    folder = work.path / "runs" / "latest"
    try:
        wait_for((folder / "char_lstm.npz").exists)
    finally:
        say("scancel", job)
    wait_for((folder / "trace.json").exists, 20)
    report = json.loads((folder / "report.json").read_text())
    assert (report["status"], report["failure"]) == ("interrupted", None)
    assert {task["host"] for task in report["tasks"]} == {FIRST, SECOND, "localhost"}
    assert "stopped after step" in (folder / "logs" / "coordinator.log").read_text()
    wait_for(lambda: not work.processes(), 10)


@needs_slurm
def test_scancel_with_a_user_signal_asks_each_script_once(work):
    job = """
        import signal, time
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        print("running")
        while not heard:
            time.sleep(0.05)
        time.sleep(1)
        print("heard", len(heard))
    """
    run = work.launch(spec("slurm", "worker"), job).until("running", 2)
    say("scancel", "--signal=USR1", say("squeue", "--noheader", "--me", "--format=%i"))
    run.ends()
    assert all(run.log(name).endswith("heard 1\n") for name in ("worker-0", "worker-1"))


@needs_slurm
def test_a_requeued_job_resumes_by_itself(work):
    job = (
        "import os, time; print('attempt', n := os.environ['LAUNCH_ATTEMPT']); time.sleep(1000 * (n == '0'))"
    )
    command = f"exec {LAUNCH} {work.write('spec.yaml', spec('slurm', 'worker'))} {work.write('job.py', job)}"
    number = work.start(["sbatch", "--parsable", "--requeue", "-N2", "--wrap", command]).ends().stdout.strip()
    log = work.path / "runs" / "latest" / "logs" / "worker-1.log"
    try:
        wait_for(lambda: log.exists() and "attempt 0" in log.read_text())
        say("scontrol", "requeue", number)
        wait_for(lambda: say("squeue", "--noheader", f"--jobs={number}", "--format=%T") == "PENDING")
        say("scontrol", "update", f"JobId={number}", "StartTime=now")  # Slurm would wait two minutes.
        wait_for(lambda: not say("squeue", "--noheader", "--me"), 200)
    finally:
        say("scancel", number)
    assert re.fullmatch(r"attempt 0\n=== launch: attempt 2 .*\nattempt 1\n", log.read_text())
    assert len(list((work.path / "runs").iterdir())) == 2


needs_large_nodes = pytest.mark.skipif(
    bool(shutil.which("sinfo")) and "gpu:4" not in say("sinfo", "--format=%G"),
    reason="the nodes lack 8 CPUs and 4 GPUs",
)
SHOW_STEP = 'echo "$SLURM_PROCID $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"'


@needs_slurm
@needs_large_nodes
@pytest.mark.parametrize(
    ("flags", "gpus", "cpus"),
    [
        ("--ntasks-per-node=4 -c2 --gres=gpu:2", 1, 8),
        ("--gpus=8", 2, 1),
        ("--ntasks-per-node=2 --gpus-per-task=1", 1, 2),
        ("--gpus=8 --ntasks-per-gpu=1", 2, 4),
    ],
)
def test_the_tasks_get_all_that_the_job_has_on_their_nodes(work, flags, gpus, cpus):
    text = f"cluster: {{worker: {{tasks: 4, gpus: {gpus}}}}}\nbackend: slurm"
    prefix = ["salloc", "-N2", *flags.split()]
    run = work.launch(text, ["sh", "-c", SHOW_STEP], flags=["--no-python"], prefix=prefix).ends()
    shares = ["0", "0", "1", "1"] if gpus == 1 else ["0,1", "0,1", "2,3", "2,3"]
    assert [run.log(f"worker-{at}") for at in range(4)] == [f"{at} {shares[at]} {cpus}\n" for at in range(4)]


@needs_slurm
@needs_large_nodes
def test_the_spec_implies_the_request_and_peers_use_the_nodes_address(work):
    text = spec("slurm", "worker").replace(
        "worker: 2", "worker: {tasks: 4, gpus: 1, threads: 3, memory: 1GB}"
    )
    address = say("getent", "hosts", SECOND).split()[0]
    say("scontrol", "update", f"NodeName={SECOND}", f"NodeAddr={address}")
    try:
        run = work.launch(text, ["sh", "-c", f"{SHOW_STEP}; echo $TF_CONFIG"], flags=["--no-python"]).ends()
    finally:
        say("scontrol", "update", f"NodeName={SECOND}", f"NodeAddr={SECOND}")
    step, config = run.log("worker-3").splitlines()
    assert step == "3 1 6"
    assert json.loads(config)["cluster"]["worker"][1].startswith(f"{address}:")


@needs_slurm
@needs_large_nodes
@pytest.mark.parametrize("flags", ["--gpus=4, --ntasks-per-node=2", "--ntasks=4, --gpus-per-task=1"])
def test_tasks_go_where_an_uneven_allocation_has_its_gpus(work, flags):
    text = (
        f"cluster: {{worker: {{tasks: 4, gpus: 1}}}}\nbackend: slurm\nslurm: {{nodes: 2, flags: [{flags}]}}"
    )
    show = ["sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"]
    run = work.launch(text, show, flags=["--no-python"]).ends()
    places = {tuple(run.log(f"worker-{at}").split()) for at in range(4)}
    assert len(places) == 4
    assert {gpu for _, gpu in places} <= set("0123")


def in_batch_job(work, command, *flags):
    """The log of each worker of each run that the command starts."""
    work.start(["sbatch", "--wait", "-N2", "--output=said", *flags, "--wrap", command]).ends()
    runs = (work.path / "runs").glob("2*")
    return sorted([log.read_text().strip() for log in sorted(run.glob("logs/worker*"))] for run in runs)


@needs_slurm
def test_workers_with_no_spec_use_the_allocation_or_their_step(work):
    launch = f"{LAUNCH} --no-python -n 2 hostname"
    work.env |= {"SLURM_STEP_ID": "7", "SLURM_STEP_NUM_TASKS": "1"}  # as if submitted from `srun --pty bash`
    found = in_batch_job(work, f"{launch} && srun -N1 -n1 -w {SECOND} {launch}")
    assert found == [[FIRST, SECOND], [SECOND, SECOND]]


@needs_slurm
def test_srun_launch_runs_one_job_and_outlasts_the_wait_of_srun(work):
    command = f"srun --wait=1 --kill-on-bad-exit {LAUNCH} --no-python -n 2 sh -c 'sleep 4; hostname'"
    assert in_batch_job(work, command, "--ntasks-per-node=2") == [[FIRST, SECOND]]
    assert (work.path / "said").read_text().count("only waits") == 3


@needs_slurm
def test_scancel_of_srun_launch_gives_scripts_their_grace_period(work):
    launch = [LAUNCH, "--out=run", work.write("spec.yaml", spec("slurm", "worker"))]
    command = ["srun", "-N2", "--kill-on-bad-exit", *launch, work.write("job.py", CHECKPOINTING)]
    run = work.start(command).until("running", 2)
    say("scancel", say("squeue", "--noheader", "--me", "--format=%i"))
    run.process.wait(60)
    wait_for((work.path / "run" / "trace.json").exists, 20)
    assert [log.read_text() for log in work.path.glob("run/logs/worker*")] == ["running\nsaving\nsaved\n"] * 2


@needs_slurm
def test_no_task_of_srun_waits_for_a_launcher_that_was_killed(work):
    command = ["srun", "-N2", LAUNCH, "--no-python", "-n", "2", "sh", "-c", "echo running; sleep 987"]
    run = work.start(command).until("running", 2)
    ranks = [each for each in work.processes() if each.cmdline()[1:2] == [LAUNCH]]
    next(each for each in ranks if each.environ()["SLURM_PROCID"] == "0").kill()
    run.ends(137, within=60)


@needs_slurm
def test_each_element_of_an_array_stays_on_its_own_node(work):
    text = work.write("spec.yaml", "{cluster: {worker: 2}, backend: slurm}")
    command = f"{LAUNCH} --out $SLURMD_NODENAME --no-python {text} sh -c 'hostname; sleep 2'"
    work.start(["sbatch", "--wait", "--array=0-1", "--exclusive", "--wrap", command]).ends()
    for node in (FIRST, SECOND):
        assert {log.read_text() for log in (work.path / node / "logs").glob("worker*")} == {f"{node}\n"}


@needs_slurm
@pytest.mark.exhaustive  # Only the backfill scheduler starts one, every 30 s.
def test_a_heterogeneous_job_is_refused_by_name(work):
    run = work.launch(spec("slurm", "worker"), "", prefix=["salloc", "-N1", ":", "-N1"])
    assert "is a heterogeneous job" in run.ends(69).stderr


@needs_slurm
def test_slurms_resolver_sees_the_real_cluster(work):
    job = """
        import tensorflow as tf
        Resolver = tf.distribute.cluster_resolver.SlurmClusterResolver
        resolver = Resolver(gpus_per_node=1, gpus_per_task=1)
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(resolver.task_id + 1.0)), None)
        try:
            Resolver({"ps": 1, "worker": 1})
        except RuntimeError as error:
            print(resolver.get_task_info(), float(total), error)
    """
    run = work.launch(spec("slurm", "worker"), job).ends()
    assert run.stdout.startswith("('worker', 0) 3.0 SlurmClusterResolver is asked for the jobs {'ps': 1,")
    assert "('worker', 1) 3.0" in run.log("worker-1")
