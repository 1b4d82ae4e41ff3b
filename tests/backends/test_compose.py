"""The project's own docker-compose.yml, on a real engine, in a copy of the project."""

import json
import os
import shutil
import subprocess

import pytest
from harness import ROOT, wait_for
from strangers import CALL

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("docker")]
UP = ["docker", "compose", "up", "--build", "--exit-code-from", "coordinator"]
NEEDED = ["launcher", "jobs", "cluster_specs", "docker"]
FILES = ["Dockerfile", ".dockerignore", "docker-compose.yml", "pyproject.toml", "README.md"]


@pytest.fixture
def project(work):
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "compose", "ls"], capture_output=True).returncode
    ):
        pytest.skip("no Docker engine with Compose is running")
    for name in NEEDED:
        shutil.copytree(ROOT / name, work.path / name)
    for name in FILES:
        shutil.copy(ROOT / name, work.path)
    work.env["COMPOSE_PROJECT_NAME"] = f"test-{work.marker}"
    yield work
    work.start(["docker", "compose", "down", "--timeout=1"]).ends()


def report(project):
    return json.loads((project.path / "runs" / "latest" / "report.json").read_text())


def test_array_arithmetic_across_four_containers_leaves_a_report_that_the_user_owns(project):
    owner = os.getuid() or 4321
    os.chown(project.path / "jobs", owner, -1)
    assert (
        "4 tasks, 58 ops in the graph: the result matches NumPy" in project.start(UP).ends(within=550).stdout
    )
    assert [task["host"] for task in report(project)["tasks"] if task["compute_ms"]] == [
        f"task{n}" for n in range(4)
    ]
    assert {path.lstat().st_uid for path in (project.path / "runs").rglob("*")} == {owner}
    states = (
        project.start(["docker", "compose", "ps", "--all", "--format={{.ExitCode}}{{.Ports}}"]).ends().stdout
    )
    assert sorted(states.split()) == [
        "0",
        "143",
        "143",
        "143",
        "143",
    ]  # No port, and nobody had to be killed.


def test_the_jobs_exit_code_is_returned_and_it_is_not_root(project):
    project.write("jobs/mine.py", "import os, sys; sys.exit(int(sys.argv[1]) if os.getuid() else 1)")
    project.start(UP, env={"JOB": "jobs/mine.py 7"}).ends(7, within=550)


def test_a_task_that_the_kernel_kills_for_memory_is_told_so(project):
    project.start(["docker", "compose", "build"]).ends(within=550)
    inside = "cd /tmp; echo 'hog = [0.5] * 10**8' >job.py; launch -n 1 job.py"
    limits = ["--memory=300m", "--memory-swap=300m", "--network=none"]
    run = project.start(["docker", "run", "--rm", *limits, "--entrypoint=sh", "tf-launch", "-c", inside])
    assert "MB): out of memory" in run.ends(69).stderr


def test_sums_far_larger_than_dev_shm_are_shared_and_leave_nothing_there(project):
    project.start(["docker", "compose", "build"]).ends(within=550)
    job = """if True:
        import keras, numpy as np
        model = keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        model.train_on_batch(np.ones((4, 2048)), np.arange(4.0)[:, None] * np.ones(2048))
        np.testing.assert_allclose(model.get_weights()[0], 2 * 1.5 / 2048, rtol=1e-5)
    """
    inside = 'cd /tmp; echo "$0" >job.py; launch -n 2 job.py && test -z "$(ls /dev/shm)"'
    docker = ["docker", "run", "--rm", "--shm-size=1m", "--network=none", "--entrypoint=sh", "tf-launch"]
    run = project.start([*docker, "-c", inside, job]).ends()
    assert "2 workers share 100% of the work of train, and sum 16.8 MB" in run.stderr


def test_only_the_coordinator_gets_in_and_a_container_keeps_out_its_other_users(project):
    project.start(["docker", "compose", "build"]).ends(within=550)
    project.start(["docker", "compose", "up", "--wait", "task0"]).ends()
    network = f"--network={project.env['COMPOSE_PROJECT_NAME']}_cluster"
    for alias, expected in (("stranger", "[]\n"), ("coordinator", "[2222]\n")):
        caller = ["docker", "run", "--rm", network, f"--network-alias={alias}", "--entrypoint=python"]
        run = project.start([*caller, "tf-launch", "-c", CALL, "1000", "task0", "", "2222"])
        assert run.ends().stdout == expected

    inside = ["docker", "compose", "exec", "-T"]
    spec = "echo 'cluster: {local: [localhost:3333]}' >s.yaml; echo 'print(1); input()' >job.py"
    command = [*inside, "task0", "sh", "-c", f"cd /tmp; {spec}; launch s.yaml job.py"]
    run = project.start(command, stdin=subprocess.PIPE).until("ready in")
    for user, expected in (("1000", "[3333]\n"), ("1001", "[]\n")):
        words = [f"--user={user}", "task0", "python", "-c", CALL, user, "127.0.0.1", "", "3333"]
        assert project.start([*inside, *words]).ends().stdout == expected
    run.process.communicate(b"\n")
    assert "turned away the user 1001" in run.ends().stderr


@pytest.mark.parametrize("silently", [False, True])
def test_the_lstm_trains_and_a_killed_container_is_named(project, silently):
    run = project.start(UP, env={"JOB": "jobs/char_lstm.py --steps 100000"})
    checkpoint = project.path / "runs" / "latest" / "char_lstm.npz"
    wait_for(checkpoint.exists, 550)
    # The first one can follow a single step, which compiles; a second means that training is under way.
    first = checkpoint.stat().st_mtime_ns
    wait_for(lambda: checkpoint.stat().st_mtime_ns != first)
    if silently:  # A dying container's network can go before its connections are reset.
        name = project.env["COMPOSE_PROJECT_NAME"]
        project.start(["docker", "network", "disconnect", f"{name}_cluster", f"{name}-task2-1"]).ends()
    project.start(["docker", "compose", "kill", "task2"]).ends()
    assert "/job:local/task:2 went away" in run.ends(69, within=30).stderr
    losses = [value for _, value in report(project)["charts"]["metrics"]["loss"]]
    assert losses[-1] < losses[0]
