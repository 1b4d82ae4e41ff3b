import os
import signal

import hypothesis
import pytest
from harness import Workspace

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure here: {report.longrepr[-1]}"
    return report
