import os
import shutil
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest
from harness import Workspace, wait_for
from two_hosts import UNSHARED, leftovers, say

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
hypothesis.settings.load_profile("seeded")
# A shell's `&` and nohup leave these ignored, and every command that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def work(tmp_path):
    """A folder to launch in. Every test that uses it also checks that no process is left."""
    with Workspace(tmp_path) as workspace:
        yield workspace


@pytest.fixture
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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # The oldest release is tested without it.

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure here: {report.longrepr[-1]}"
    return report
