"""Real sshd and real Slurm. TEST_HOSTS names two hosts, which are also Slurm's nodes where there is Slurm."""

import contextlib
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ENDLESS, JOBS, LAUNCH, PROGRAMS, ROOT, SPECS, row, wait_for
from test_keras_workers import RESUMING
from test_placing import SESSION

HOSTS = os.environ.get("TEST_HOSTS", "").split()
FIRST, SECOND = [*HOSTS, "", ""][:2]
UNSHARED = Path("/run/local")
pytestmark = [
    pytest.mark.hosts,
    pytest.mark.xdist_group("hosts"),
    pytest.mark.skipif(len(HOSTS) < 2, reason="TEST_HOSTS does not name two hosts"),
]
needs_slurm = pytest.mark.skipif(not shutil.which("salloc"), reason="Slurm is not installed")
both_backends = pytest.mark.parametrize("backend", ["ssh", pytest.param("slurm", marks=needs_slurm)])
NAPPING = """
    import subprocess, time
    subprocess.run("setsid sleep 987 &", shell=True)
    print("running")
    time.sleep(1000)
"""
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


def say(*command):
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout.strip()


def spec(backend, job, more=""):
    if backend == "ssh":
        return f"cluster: {{{job}: [{FIRST}, {SECOND}]}}\n{more}"
    return f"cluster: {{{job}: 2}}\nbackend: slurm\nslurm: {{nodes: 2}}\n{more}"


def leftovers():
    return [
        found
        for host in HOSTS
        if (found := say("ssh", host, "pgrep -af 'launcher[.](agent|task)|sleep 98[7]'"))
    ]


@pytest.fixture(autouse=True)
def nothing_is_left_on_any_host(work):
    yield
    wait_for(lambda: not leftovers(), 5)
    if shutil.which("squeue"):
        wait_for(lambda: not say("squeue", "--noheader", "--me"), 60)


@pytest.fixture
def unshared():
    if not UNSHARED.is_dir():
        pytest.skip(f"{UNSHARED} is not a folder that each host has for itself")
    with tempfile.TemporaryDirectory(dir=UNSHARED) as folder:
        yield Path(folder)


@both_backends
def test_a_server_job(work, backend):
    run = work.launch(
        SPECS / "slurm.yaml" if backend == "slurm" else spec("ssh", "local"), JOBS / "array_arithmetic.py"
    )
    assert "the result matches NumPy" in run.ends().stdout
    assert {task["host"] for task in run.report["tasks"] if task["compute_ms"] and task["cpu_s"]} == {
        FIRST,
        SECOND,
    }
    assert run.stderr.count("open to its network") == 1
    assert ".cc:" in run.log("local-1")


@both_backends
def test_a_script_job(work, backend):
    run = work.launch(spec(backend, "worker"), PROGRAMS / "multi_worker.py").ends()
    assert run.stdout == "RESULT d_loop replicas=2 w=2.00,-3.00\n"
    assert row(run.report["transfers"], source="/job:worker/task:1")["bytes_per_step"] > 0


def test_an_eager_job_on_localhost_and_a_host_whose_clock_is_wrong(work):
    if not shutil.which("faketime"):
        pytest.skip("faketime is not installed")
    python = work.write(
        "skewed", f'#!/bin/sh\nexec faketime -m --exclude-monotonic -f +30s {sys.executable} "$@"'
    )
    python.chmod(0o755)
    job = """
        import json, os
        import tensorflow as tf
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
        @tf.function
        def step(x):
            with tf.device("/job:local/task:1"):
                y = tf.matmul(x, x, name="far")
            with tf.device("/job:local/task:0"):
                return tf.reduce_sum(y, name="near")
        for _ in range(5):
            print(float(step(tf.ones([300, 300]))))
    """
    run = work.launch(f"cluster: {{local: [localhost, {FIRST}]}}\npython: {python}", job).ends()
    assert run.stdout == "27000000.0\n" * 5
    assert run.report["clocks"][0]["offset_ms"] == pytest.approx(30_000, abs=50)
    assert [link["name"] for link in run.report["critical_path"]][-3:] == ["far", "far", "near"]
    assert run.report["wall_s"] < 30


@both_backends
def test_arguments_variables_and_stdin_arrive_as_typed_and_secrets_stay_out_of_ps(work, backend):
    awkward = "a b 'c' \"d\" $(touch pwned) `e` \\ é"
    job = """
        import json, os, subprocess, sys
        listing = subprocess.run(["ps", "axww"], capture_output=True, text=True).stdout
        print(json.dumps([sys.argv[1:], os.environ["A"], os.environ["KEY"] in listing, sys.stdin.read()]))
    """
    typed = work.write("typed", "x" * 200_000)
    with typed.open() as stdin:
        run = work.launch(
            spec(backend, "worker", f"env: {{A: {json.dumps(awkward)}, KEY: hunter2}}"),
            job,
            awkward,
            stdin=stdin,
        )
    assert json.loads(run.ends().stdout) == [[awkward], awkward, False, "x" * 200_000]


def test_without_a_shared_disk_the_job_is_sent_and_its_files_come_back_after_a_restart(work, unshared):
    job = """
        import os, socket, sys
        import helper
        mark = os.path.join(os.environ["LAUNCH_RUN_DIR"], "checkpoint")
        if os.environ["LAUNCH_ATTEMPT"] == "0":
            print(socket.gethostname(), file=open(mark, "w"), flush=True)
            os.kill(os.getpid(), 9)
        print(sorted(os.listdir("code")), open("code/data/kept.txt").read(), open(mark).read(), os.getcwd())
        open("result.txt", "w").write("made there")
    """
    files = {"job.py": job, "helper.py": "", "data/kept.txt": "kept", "big.bin": "", ".gitignore": "*.bin"}
    for name, text in files.items():
        work.write(unshared / "code" / name, text)
    work.write(
        unshared / "spec.yaml",
        f"cluster: {{worker: [{FIRST}]}}\nrestarts: 1\nenv: {{PYTHONDONTWRITEBYTECODE: 1}}",
    )
    listing, far_cwd = work.command("spec.yaml", "code/job.py", cwd=unshared).ends().stdout.splitlines()
    assert listing == f"['.gitignore', 'data', 'helper.py', 'job.py'] kept {FIRST}"
    returned = unshared / "runs" / "latest" / "hosts" / FIRST
    assert {str(path.relative_to(returned)) for path in returned.rglob("*.*")} == {"job/result.txt"}
    assert (returned / "run" / "checkpoint").read_text() == f"{FIRST}\n"
    assert say("ssh", FIRST, f"test -e {shlex.quote(far_cwd.strip())} || echo gone") == "gone"


@both_backends
def test_keras_trains_on_both_hosts_and_resumes_from_its_backup(work, backend):
    run = work.launch(spec(backend, "worker", "data_parallel: true\nrestarts: 1"), RESUMING).ends()
    assert run.stdout == "epochs [3, 4] equal True\n"


def test_keras_resumes_and_loads_what_it_saved_without_a_shared_disk(work, unshared):
    work.write(unshared / "job.py", RESUMING)
    work.write(unshared / "spec.yaml", spec("ssh", "worker", "data_parallel: true\nrestarts: 1"))
    run = work.command("spec.yaml", "job.py", cwd=unshared).ends()
    assert run.stdout == "epochs [3, 4] equal True\n"
    assert "[worker:1] epochs [3, 4] equal True" in run.stderr
    assert (unshared / "runs" / "latest" / "hosts" / FIRST / "job" / "model.keras").exists()


@both_backends
def test_a_package_is_sent_and_a_resumed_run_finds_its_files_again(work, unshared, backend):
    job = """
        import os, pathlib
        from . import version
        folder, attempt = pathlib.Path(os.environ["LAUNCH_RUN_DIR"]), os.environ["LAUNCH_ATTEMPT"]
        print(version.NAME, os.environ["ID"], [path.name for path in folder.glob("*.ckpt")], folder)
        for path in folder.glob("*.ckpt"):
            path.unlink()
        (folder / f"{attempt}.ckpt").touch()
    """
    for name, text in {"__init__.py": "", "train.py": job, "version.py": "NAME = 'old'"}.items():
        work.write(unshared / "src" / "pkg" / name, text)
    work.write(unshared / "spec.yaml", spec(backend, "worker", "task_env: {ID: $job_name-$task_index}"))
    options = {"cwd": unshared, "env": {"PYTHONPATH": "src"}}
    first = work.command("spec.yaml", "-m", "pkg.train", **options).ends().stdout
    assert first.startswith("old worker-0 [] ")
    work.write(unshared / "src" / "pkg" / "version.py", "NAME = 'mended'")
    second = work.command("--resume", "runs/latest", **options).ends().stdout
    assert second == first.replace("old worker-0 []", "mended worker-0 ['0.ckpt']")
    assert [path.name for path in (unshared / "runs" / "latest" / "hosts").rglob("*.*")] == ["1.ckpt"] * 2


def test_a_killed_run_resumes_with_the_files_that_stayed_and_a_wrapper_that_was_edited(work, unshared):
    wrapper = work.write(unshared / "run.sh", "#!/bin/sh\necho kept > state\necho running\nsleep 987")
    wrapper.chmod(0o755)
    work.write(unshared / "state", "as sent")
    work.write(unshared / "spec.yaml", f"cluster: {{worker: [{getpass.getuser()}@{FIRST}]}}")
    work.command("--no-python", "spec.yaml", "./run.sh", cwd=unshared).until("running").process.kill()
    wait_for(lambda: not leftovers())
    wrapper.write_text("#!/bin/sh\ncat state")
    assert work.command("--resume", "runs/latest", cwd=unshared).ends().stdout == "kept\n"
    assert [path.name for path in (unshared / "runs/latest/hosts" / FIRST / "job").iterdir()] == ["state"]


def test_the_tutorial(work):
    text = (ROOT / "docs" / "tutorial.md").read_text().replace("node1, node2", f"{FIRST}, {SECOND}")
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for block in (block for language, block in blocks if language != "sh"):
        work.write(block.split()[1], block)
    commands = "".join(block for language, block in blocks if language == "sh")
    env = {"PATH": f"{Path(LAUNCH).parent}:{os.environ['PATH']}"}
    output = work.start(["sh", "-ec", commands], env=env).ends(within=500).stdout
    assert re.search(r"--rate +loss +train p50", output)
    assert re.search(r"runs/night +running", output)
    assert "Epoch 1/200" not in output
    assert "Epoch 200/200" in output
    report = json.loads((work.path / "runs" / "night" / "report.json").read_text())
    assert (report["status"], report["attempts"]) == ("succeeded", 2)


@both_backends
def test_a_placement_needs_no_shared_disk_and_is_kept_by_a_resumed_run(work, unshared, backend):
    work.write(unshared / "job.py", SESSION)
    work.write(unshared / "spec.yaml", spec(backend, "local"))
    work.write(unshared / "mine.yaml", "upper: local:1")
    words = ["--placement", "mine.yaml"] if backend == "ssh" else ["place"]
    run = work.command(*words, "spec.yaml", "job.py", "saved", cwd=unshared).ends()
    if backend == "slurm":
        assert "the original" in run.stdout
        assert run.stderr.count("Slurm job") <= 2  # One allocation serves all its runs.
    else:
        (unshared / "mine.yaml").unlink()
        assert work.command("--resume", "runs/latest", cwd=unshared).ends().stdout == run.stdout
        assert "/job:local/task:1" in json.loads(run.stdout)[1]["upper/w"]
        assert (unshared / "saved.data-00000-of-00001").exists()


def test_a_folder_over_the_limit_is_refused(work, unshared):
    with open(unshared / "weights.bin", "wb") as file:
        file.truncate(200_000_000)
    run = work.launch(spec("ssh", "worker"), work.write(unshared / "job.py", "")).ends(2)
    assert "weights.bin alone is 200 MB" in run.stderr


def test_workdir_and_address(work):
    more = f"workdir: /usr\nhosts: {{{SECOND}: {{address: peer.invalid}}}}"
    run = work.launch(
        spec("ssh", "worker", more), "import os; print(os.getcwd(), os.environ['TF_CONFIG'])"
    ).ends()
    assert run.stdout.startswith("/usr ")
    assert '"peer.invalid:' in run.stdout
    assert (
        "there is no folder /nowhere"
        in work.launch(spec("ssh", "worker", "workdir: /nowhere"), "").ends(69).stderr
    )


def test_every_hosts_problem_is_in_one_table(work):
    work.write("other/tensorflow-2.1.0.dist-info/METADATA", "Name: tensorflow\nVersion: 2.1.0")
    older = work.write("older", f'#!/bin/sh\nPYTHONPATH={work.path}/other exec {sys.executable} "$@"')
    bare = work.write("bare", f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    for wrapper in (older, bare):
        wrapper.chmod(0o755)
    unknown_key = say("getent", "hosts", FIRST).split()[0]
    text = f"""
        cluster: {{local: [{FIRST}, {SECOND}, nowhere.invalid, {unknown_key}]}}
        hosts: {{{FIRST}: {{python: {older}}}, {SECOND}: {{python: {bare}}}}}
    """
    lines = work.launch(text, ENDLESS).ends(69, within=30).report["failure"]["reason"].splitlines()[2:]
    for line, words in zip(
        lines, ["has TensorFlow 2.1.0", "not installed", "unreachable", "check its key"], strict=True
    ):
        assert words in line


@both_backends
def test_a_killed_remote_task_is_named_and_restarted(work, backend):
    run = work.launch(spec(backend, "worker", "restarts: 1"), NAPPING)
    for attempt in (1, 2):
        run.until("running", 2 * attempt)
        say("ssh", SECOND, f"kill -9 {run.pid('/job:worker/task:1')}")
    run.ends(69, within=5)
    assert [attempt["failure"]["task"] for attempt in run.report["attempt_log"]] == ["/job:worker/task:1"] * 2


@both_backends
def test_a_killed_launcher_leaves_nothing(work, backend):
    run = work.launch(spec(backend, "worker"), NAPPING).until("running", 2)
    assert leftovers()
    run.process.kill()
    wait_for(lambda: not leftovers() and not work.processes(), 5)


@pytest.mark.parametrize(
    ("backend", "job", "script"),
    [("ssh", "local", ENDLESS), pytest.param("slurm", "worker", NAPPING, marks=needs_slurm)],
    ids=["ssh", "slurm"],
)
def test_a_cut_link_is_named_and_the_host_that_was_cut_off_ends_its_tasks(work, backend, job, script):
    run = work.launch(spec(backend, job, "freeze_timeout: 3"), script).until("running", 1 + (job == "worker"))
    far_pid = run.pid(f"/job:{job}/task:1")
    with cut_off(SECOND):
        run.ends(69, within=3 + 7)
        wait_for(lambda: not os.path.exists(f"/proc/{far_pid}"), 3)  # These hosts share their process table.
    assert run.report["failure"]["task"] == f"/job:{job}/task:1"


@contextlib.contextmanager
def cut_off(host):
    if not say("ip", "link", "show", f"to-{host}"):
        pytest.skip(f"there is no link to-{host} to cut")
    subprocess.run(["ip", "link", "set", f"to-{host}", "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"to-{host}", "up"], check=True)


def test_keras_goes_on_without_a_host_that_stays_away_and_takes_it_back_later(work):
    job = """
        import json, os, time
        import keras
        import numpy as np

        workers = len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
        attempt = int(os.environ["LAUNCH_ATTEMPT"])

        class Pause(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                if (attempt, epoch) in [(0, 2), (1, 4)]:
                    time.sleep(1)
                    print(f"paused at {epoch} on {workers}")
                    time.sleep(1000)

        x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
        layers = [keras.layers.Dense(1, kernel_initializer="zeros") for _ in range(2)]
        models = [keras.Sequential([keras.Input((3,)), layer]) for layer in layers]
        backup = keras.callbacks.BackupAndRestore(os.environ["LAUNCH_RUN_DIR"] + "/backup")
        for model, callbacks in zip(models, [[backup, Pause()], []]):
            model.compile(keras.optimizers.Adam(0.1), "mse")
            model.fit(x, x.sum(1), 8, 6, verbose=0, callbacks=callbacks, shuffle=False)
        print(workers, "workers, equal", np.allclose(*(each.get_weights()[0] for each in models), atol=1e-4))
    """
    workers = f"{{tasks: [{FIRST}, {SECOND}, localhost], min_tasks: 2}}"
    text = f"cluster: {{worker: {workers}}}\ndata_parallel: true\nrestarts: 2\nfreeze_timeout: 8"
    run = work.launch(text, job).until("paused at 2 on 3", 3)
    with cut_off(FIRST):
        run.until("paused at 4 on 2", 2)
    wait_for(lambda: say("ssh", FIRST, "echo back"))
    os.kill(run.pid("/job:worker/task:1"), signal.SIGKILL)
    assert run.ends().stdout == "paused at 2 on 3\npaused at 4 on 2\n3 workers, equal True\n"
    hosts = [list(each["hosts"].values()) for each in run.report["attempt_log"]]
    assert hosts == [[FIRST, SECOND, "localhost"], [SECOND, "localhost"], [FIRST, SECOND, "localhost"]]
    for text in (run.stderr, (run.folder / "report.html").read_text()):
        assert f"with 2 tasks, numbered anew, without {FIRST}: " in text
        assert f"with 3 tasks, since {FIRST} came back" in text


@both_backends
def test_a_task_whose_agent_was_killed_is_replaced_on_its_address(work, backend):
    job = """
        import os, time
        print("running", os.environ["LAUNCH_ATTEMPT"], os.environ["TF_CONFIG"])
        while not os.path.exists("stop"):
            time.sleep(0.1)
    """
    text = spec(backend, "worker", "restarts: 1").replace("worker: ", "worker: {replace: true, tasks: ")
    run = work.launch(text.replace("}\n", "}}\n", 1), job).until("running", 2)
    say("ssh", SECOND, f"kill -9 $(ps -o ppid= {run.pid('/job:worker/task:1')})")
    run.until("running 1")
    work.write("stop", "")
    first, second = run.ends().log("worker-1").splitlines()
    assert (second, run.stdout.count("running")) == (first.replace("running 0", "running 1"), 1)


def test_ctrl_c_between_attempts_brings_a_hosts_files_back(work, unshared):
    work.write(unshared / "job.py", "import os\nprint(1, file=open('made', 'a'), flush=True)\nos.abort()")
    work.write(unshared / "spec.yaml", f"cluster: {{worker: [{FIRST}]}}\nrestarts: 9")
    run = work.command("spec.yaml", "job.py", cwd=unshared).until("Restart 3 of 9")
    run.process.send_signal(signal.SIGINT)
    assert f"the files that the job wrote on {FIRST} are in" in run.ends(130).stderr
    assert (unshared / "runs" / "latest" / "hosts" / FIRST / "job" / "made").read_text().startswith("1\n" * 3)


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
    assert log.read_text() == "attempt 0\nattempt 1\n"
    assert len(list((work.path / "runs").iterdir())) == 2
