"""A live page keeps current, and keeps what its reader has chosen."""

import contextlib
import functools
import http.server
import threading

import pytest
from harness import wait_for
from made_up import ring, training, worker
from pages import DESKTOP, first_row, in_view, texts, tip, tip_after
from playwright.sync_api import expect

from launcher.reports import html
from launcher.run_folder import RunFolder
from launcher.timing.model import Finding, OpRow

PATIENCE_MS = 90_000


@pytest.fixture
def page(browser):
    errors, page = [], browser.new_page(**DESKTOP)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@contextlib.contextmanager
def served(folder, policy=None):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            if policy:
                self.send_header("Content-Security-Policy", policy)
            self.send_header("Cache-Control", "no-store" if policy else "max-age=3600")
            super().end_headers()

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/report.html"
        finally:
            server.shutdown()


@pytest.fixture(params=["file", "server"])
def url(request, tmp_path):
    with served(tmp_path) as address:
        yield address if request.param == "server" else (tmp_path / "report.html").as_uri()


def publish(folder, report, steps, status="running", key="1"):
    report.status = status
    RunFolder(folder).write("report.html", html.render(report, steps, None, 0.5 * (status == "running"), key))


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, timeout=PATIENCE_MS)


@pytest.mark.thorough
def test_an_update_keeps_all_that_the_reader_has_chosen(page, url, tmp_path):
    report, steps = training()
    report.ops += [OpRow(worker(2), f"more{at}/MatMul", "MatMul", "step", 1, at, at) for at in range(40)]
    publish(tmp_path, report, steps)
    page.goto(url)
    page.click("#attempts summary")
    page.select_option("#call", index=1)
    page.click("#zoom-in")
    page.click("text=By time")
    page.click("#ops button:text-is('Op')")
    page.fill("#op-filter", "matmul")
    page.locator("#ops .scroll").evaluate("frame => { frame.scrollTop = 200 }")
    (chart := page.locator("#metric-charts svg").first).focus()
    assert tip_after(page, "ArrowRight", "ArrowRight") == "loss\n3 at 3 s"

    def state():
        return (
            *(page.input_value("#call"), in_view(page), texts(page, "[aria-pressed=true]"), tip(page)),
            *(page.input_value("#op-filter"), texts(page, "[aria-sort]"), page.is_visible("#attempts pre")),
            chart.evaluate(
                "svg => [svg === document.activeElement, Math.round(svg.getBoundingClientRect().y)]"
            ),
            page.locator("#ops .scroll").evaluate("frame => frame.scrollTop"),
        )

    before = state()
    report.findings.append(Finding("any", "Something new", "", ""))
    report.charts.metrics["loss"].append((30, 0.5))
    report.ops += [OpRow(worker(1), name, "Op", "step", 1, 1, 1) for name in ("zz/MatMul", "Relu")]
    publish(tmp_path, report, ring(3, "later")[1])
    shows(page, "#findings", "Something new")
    assert state() == before
    assert (texts(page, "#ops tr:visible .name")[-1], page.inner_text("#op-matches")) == (
        "zz/MatMul",
        "43 of 45",
    )
    assert tip_after(page, "End") == "loss\n0.5 at 30 s"
    assert "later, call 3: 9 ms" in texts(page, "#call option")

    chart.hover()
    before = state()
    publish(tmp_path, report, steps, "succeeded")
    shows(page, "h1", "succeeded")
    assert (state(), page.title(), page.inner_text("#as-of")) == (before, "train.py: succeeded", "")
    assert page.evaluate("[history.length, frames.length]") == [2, 0]


@pytest.mark.parametrize("url", ["file"], indirect=True)
def test_parts_that_come_later_work_and_a_missing_file_does_no_harm(page, url, tmp_path):
    report, steps = training()
    early = ring(2)[0]
    early.traced_step, early.transfers = None, []
    publish(tmp_path, early, [])
    page.goto(url)
    (tmp_path / "report.html").unlink()
    page.wait_for_event("framenavigated")
    assert page.locator("#timeline, #ops, #matrix").count() == 0
    publish(tmp_path, report, steps)
    shows(page, "#ops", "dense/MatMul")
    _, whole = in_view(page)
    page.click("#zoom-in")
    page.click("#ops button:text-is('Op')")
    page.locator("#matrix .flow").first.hover()
    assert (in_view(page)[1], first_row(page, "#ops")["Op"]) == (whole / 2, "dense/MatMul")
    assert tip(page).startswith("worker:0 to worker:1")


def test_a_page_in_a_sandbox_reloads_and_keeps_its_choices(page, tmp_path):
    report, steps = training()
    report.status = "running"
    (tmp_path / "report.html").write_bytes(html.render(report, steps, None, 2, "1"))
    with served(tmp_path, "frame-ancestors 'self'; sandbox allow-scripts") as address:
        page.goto(address)
        page.click("text=By time")
        publish(tmp_path, report, steps, "succeeded")
        shows(page, "h1", "succeeded")
        expect(page.locator("[aria-pressed=true]")).to_have_text("By time")


@pytest.mark.parametrize("url", ["file"], indirect=True)
def test_a_page_takes_nothing_from_another_run_in_its_folder(page, url, tmp_path):
    publish(tmp_path, *training())
    page.goto(url)
    publish(tmp_path, *training(), "failed", key="2")
    for _ in range(2):
        page.wait_for_event("frameattached")
    assert "running" in page.inner_text("h1")


@pytest.mark.thorough
def test_a_real_run_is_followed_to_its_end(page, work):
    job = """
        import os, time
        import tensorflow as tf
        import launcher

        step = tf.function(lambda x: tf.tanh(x @ x) @ x)
        while not os.path.exists("enough"):
            launcher.record(loss=float(step(tf.ones([200, 200]))[0, 0]))
            time.sleep(0.01)
    """
    run = work.launch("cluster: {worker: 1}", job)
    wait_for((run.folder / "report.html").exists)
    page.goto((run.folder / "report.html").as_uri())
    page.evaluate("window.neverReloaded = true")
    shows(page, "#call", "call")
    shows(page, "#metrics", "By time")
    assert "job" in texts(page, "#run p")[0].rpartition("·")[2]
    assert page.locator("#run .bar .compute").count() == 1
    page.click("#zoom-in")
    page.click("text=By time")
    page.fill("#op-filter", "matmul")
    before, calls = in_view(page), page.locator("#steps td:nth-child(2)").first
    expect(calls).not_to_have_text(calls.inner_text(), timeout=PATIENCE_MS)
    work.write("enough", "")
    run.ends()
    shows(page, "h1", "succeeded")
    assert (in_view(page), texts(page, "[aria-pressed=true]")) == (before, ["By time"])
    assert page.evaluate("[neverReloaded, document.activeElement.id]") == [True, "op-filter"]
    assert {text.partition(" ")[0] for text in texts(page, "#ops tr:visible td:nth-child(5)")} == {"MatMul"}
