import os
import subprocess
import time

import psutil
import pytest
from harness import wait_for
from hypothesis import given
from hypothesis import strategies as st

from launcher.records.pipes import Lines
from launcher.supervisor.noise import NoiseFilter

FLOOD = """
    import sys
    chunk = {chunk!r} * (1_000_000 // len({chunk!r}))
    for _ in range({megabytes}):
        sys.stdout.buffer.write(chunk)
"""


def test_the_lead_owns_stdout_byte_for_byte_and_the_others_are_prefixed_text(work):
    job = r"import sys; sys.stdout.buffer.write(b'\xff\x1b]0;title\x07\r\nno end')"
    run = work.launch("cluster: {worker: 2}", job, flags=["--quiet"], stdout=subprocess.PIPE)
    assert run.process.communicate()[0] == b"\xff\x1b]0;title\x07\r\nno end"
    assert run.ends().stderr == "[worker:1] \ufffd\\x1b]0;title\\x07\n[worker:1] no end\n"


@pytest.mark.parametrize(
    ("chunk", "megabytes"),
    [(b"x", 400), (b"a line\n", 120), (bytes(range(256)), 120)],
    ids=["endless", "lines", "binary"],
)
@pytest.mark.exhaustive
def test_a_flood_takes_bounded_memory_and_disk(work, chunk, megabytes):
    job = FLOOD.format(chunk=chunk, megabytes=megabytes)
    run = work.launch("cluster: {worker: 2}", job, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while run.process.poll() is None:
        peak = max(
            [
                peak,
                *(
                    each.info["memory_info"].rss
                    for each in psutil.process_iter(["memory_info", "environ"])
                    if (each.info["environ"] or {}).get("TEST_MARKER") == work.marker
                ),
            ]
        )
        time.sleep(0.2)
    run.ends()
    assert 0 < peak < 150e6
    assert sum(path.stat().st_size for path in run.folder.glob("logs/worker-1.*")) <= 100e6
    for path in run.folder.glob("logs/*"):
        path.unlink()


def test_stdout_closed_early_ends_the_job_as_under_python(work):
    run = work.launch("cluster: {worker: 1}", "while True: print('y')", stdout=subprocess.PIPE)
    assert run.process.stdout.readline() == b"y\n"
    run.process.stdout.close()
    assert "closed it early" in run.ends(1, within=10).stderr


def test_a_reader_that_never_reads_does_not_block_a_signal(work):
    run = work.launch("cluster: {worker: 1}", "while True: print('y' * 999)", stdout=subprocess.PIPE)
    wait_for(lambda: run.events("started") and len(run.log("worker-0")) > 200_000)
    run.process.terminate()
    run.ends(143, within=10)


def test_a_full_stdout_is_reported(work):
    with open("/dev/full", "wb") as full:
        run = work.launch("cluster: {worker: 1}", "print('precious')", stdout=full).ends()
    assert "cannot write to stdout: No space left on device" in run.stderr
    assert run.log("worker-0") == "precious\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_is_reported_and_the_job_goes_on(work):
    (work.path / "run0").mkdir()
    small_disk = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64k tmpfs run0; exec "$@"', "-"]
    run = work.launch(
        "cluster: {worker: 1}", "for _ in range(9999): print('x' * 99)", prefix=small_disk
    ).ends()
    assert len(run.stdout) == 999_900
    assert "worker-0.log: No space left on device" in run.stderr
    assert "cannot write the report" in run.stderr
    assert "Traceback" not in run.stderr


NOISE = [
    b"WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n",
    b"I0000 00:00:1.5  12 cpu_feature_guard.cc:227] Optimized\nTo enable the following instructions: AVX2\n",
    b"E0000 00:00:1.5  12 cuda_platform.cc:52] failed call to cuInit: UNKNOWN ERROR (303)\n",
    b"W0000 00:00:1.5  12 a.cc:1] x\n=== Source Location Trace: ===\nxla/tsl/b.cc:22\n\n",
    b"E0000 00:00:1.5  12 a.cc:1] x\nany words\n\nand more\n=== Source Location Trace: === \nb.cc:22\n\n",
    b"E0000 00:00:1.5  12 a.cc:1] x\nAdditional GRPC error information:\n:UNAVAILABLE:failed to connect\n",
    b"2026-01-01 10:00:00.1: E a.cc:1] Unhealthy:\n/job:worker/task:1\nThe tasks have crashed. Check\n",
]
SPEECH = [
    b"W0000 00:00:1.5  12 gpu_device.cc:2] Cannot dlopen some GPU libraries.\nSkipping registering GPU\n",
    b"E0000 00:00:1.5  12 a.cc:5] failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n",
    b"loss: 0.5\n",
    b"I1225 10:00:00.1 140 train.py:7] from absl\n",
    b"F0000 00:00:1.5  12 a.cc:1] Check failed\n",
]


@given(st.lists(st.lists(st.sampled_from(NOISE + SPEECH))))
def test_noise_is_dropped_and_nothing_else(writes):
    noise_filter = NoiseFilter()
    kept = b"".join(noise_filter.feed(b"".join(write)) for write in writes)
    assert kept == b"".join(text for write in writes for text in write if text in SPEECH)


@given(st.lists(st.binary() | st.just(b"\n")))
def test_lines_do_not_depend_on_how_they_arrive(chunks):
    lines = Lines()
    assert [line for chunk in chunks for line in lines.feed(chunk)] == b"".join(chunks).split(b"\n")[:-1]
