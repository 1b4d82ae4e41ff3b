"""The page, in a real browser."""

import shutil

import pytest
from harness import ROOT
from playwright.sync_api import sync_playwright

from launcher import events, reports
from launcher.events import Interval, Op, Transfer
from launcher.run_folder import RunFolder
from launcher.timing.ledger import Ledger

HOSTILE = "</script><img src=x onerror='window.hacked = 1'>{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser):
    """Opens a run's page, and checks in the end that it made no error and asked for nothing else."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_page
    assert (errors, len(requests)) == ([], 1)
    page.close()


def test_the_timeline_zooms_and_the_op_table_sorts(show, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "session", tmp_path / "run")
    reports.rebuild(folder)
    page = show(folder)
    assert "computes for" in page.locator("section").first.inner_text()
    timeline = page.locator("#timeline")
    whole, picture = float(timeline.get_attribute("data-span")), timeline.screenshot()
    page.click("#zoom-in")
    assert float(timeline.get_attribute("data-span")) == whole / 2
    assert timeline.screenshot() != picture
    page.locator("#matrix .flow").first.hover()
    assert "1.05 MB" in page.inner_text("#tip")
    assert page.locator("#charts svg path").count() >= 3

    def first_op():
        return page.locator("#ops td").first.inner_text()

    assert first_op().startswith("slow/mm")
    page.click("#ops th:text-is('Op')")
    assert first_op() == "aside"


def test_a_failed_run_leads_with_its_cause_and_names_stay_text(show, work):
    job = f"""
        import launcher
        for _ in range(3):
            with launcher.span({HOSTILE!r}):
                launcher.record(**{{{HOSTILE!r}: 1}})
        raise ValueError({HOSTILE!r})
    """
    page = show(work.launch("cluster: {worker: 1}", job, HOSTILE).ends(1).folder)
    assert f"raised ValueError: {HOSTILE}" in page.locator("section").first.inner_text()
    assert page.inner_text("#steps td") == page.locator("#charts h2").nth(1).inner_text() == HOSTILE
    assert page.locator("img").count() == 0


def test_64_tasks_fit_the_page(show, tmp_path):
    names = [f"/job:local/task:{index}" for index in range(64)]
    ops = [Op(name, HOSTILE, "MatMul", 1000 * at, 1000 * at + 900) for at, name in enumerate(names)]
    transfers = [
        Transfer(op.task, names[at - 1], HOSTILE, op.end, op.end + 99, 5000) for at, op in enumerate(ops)
    ]
    recorded = [
        events.AttemptBegan([events.Planned(name, "server", "localhost", False) for name in names]),
        events.Usage(dict.fromkeys(names, (1, 300))),
        events.Trace(Interval(HOSTILE, 2, 0, 65_000), ops, transfers, {}, task=names[0]),
    ]
    reports.publish(RunFolder(tmp_path), Ledger.of(recorded), pytest.fail)
    page = show(tmp_path)
    assert page.locator("#matrix .flow").count() == page.locator("#tasks tbody tr").count() == 64
    assert page.locator("#timeline").bounding_box()["height"] < 900
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.locator("img").count() == 0
