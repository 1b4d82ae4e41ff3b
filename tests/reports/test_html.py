"""The page, in a real browser."""

import itertools
import shutil

import pytest
from harness import ROOT
from made_up import HOSTILE, ring, training, worker
from pages import DESKTOP, PHONE, first_row, in_view, texts, tip, tip_after

from launcher import reports
from launcher.records.events import Failure
from launcher.reports import html
from launcher.run_folder import RunFolder
from launcher.timing.model import Finding, LayerRow, MetricRow, OpRow, PathRow, TransferRow

# Of each element that has text, by WCAG's formula. The canvas turns any CSS colour into bytes.
CONTRASTS = """elements => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    function luminance(...colours) {
        for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
            .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    }
    const behind = (at) => (at ? [...behind(at.parentElement), getComputedStyle(at).backgroundColor] : []);
    return elements.filter((at) => at.innerText?.trim()).map((at) => {
        const ratio = luminance(getComputedStyle(at).color) / luminance(...behind(at));
        return [Math.max(ratio, 1 / ratio), at.innerText];
    });
}"""


@pytest.fixture
def visit(browser):
    """Opens a run's page, and checks in the end that it made no error and loaded nothing else."""
    pages, errors, loaded = [], [], []

    def open_page(folder, device=DESKTOP, **options):
        pages.append(page := browser.new_page(offline=True, **device, **options))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or loaded.append(request.url))
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == loaded == []


@pytest.fixture
def show(visit, tmp_path):
    def render(report, steps, *device, **options):
        (tmp_path / "report.html").write_bytes(html.render(report, steps, RunFolder(tmp_path)))
        return visit(tmp_path, *device, **options)

    return render


def swipe(page, start, end):
    """Moves fingers along the timeline, from the places `start` to the places `end`."""
    page.locator("#timeline").scroll_into_view_if_needed()
    box, screen = page.locator("#timeline").bounding_box(), page.context.new_cdp_session(page)
    for kind, places in (("touchStart", start), ("touchMove", end), ("touchEnd", [])):
        fingers = [{"id": finger, "x": x, "y": box["y"] + 60} for finger, x in enumerate(places)]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})


def test_the_timeline_zooms_and_the_op_table_sorts(visit, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "format-1" / "session", tmp_path / "run")
    reports.rebuild(folder)
    page = visit(folder)
    assert "computes for" in page.inner_text("#findings")
    timeline = page.locator("#timeline")
    whole, picture = float(timeline.get_attribute("data-span")), timeline.screenshot()
    page.click("#zoom-in")
    assert float(timeline.get_attribute("data-span")) == whole / 2
    assert timeline.screenshot() != picture
    page.hover("#matrix .flow:text-is('1.05 MB')")
    assert "1.05 MB in all" in page.inner_text("#tip")
    assert page.locator("#charts svg path").count() >= 3

    def first_op():
        return page.locator("#ops td").first.inner_text()

    assert "slow/mm" in first_op()
    page.click("#ops button:text-is('Op')")
    assert first_op().startswith("aside")


def test_a_failed_run_leads_with_its_cause_and_names_stay_text(visit, work):
    job = f"""
        import launcher
        for _ in range(3):
            with launcher.span({HOSTILE!r}):
                launcher.record(**{{{HOSTILE!r}: 1}})
        raise ValueError({HOSTILE!r})
    """
    page = visit(work.launch("cluster: {worker: 1}", job, HOSTILE).ends(1).folder)
    assert f"raised ValueError: {HOSTILE}" in page.locator("section").first.inner_text()
    assert page.inner_text("#steps td").splitlines()[0] == page.inner_text("#metric-charts h2") == HOSTILE
    assert page.get_attribute("#failure a", "href") == "logs/worker-0.log"
    assert page.locator("img").count() == 0


def test_the_loop_leads_and_findings_follow_with_their_source(show):
    report, steps = training()
    report.attempt_log = report.attempt_log[-1:]
    page = show(report, steps)
    assert page.eval_on_selector_all("section", "all => all.map(at => at.id)")[:2] == ["loop", "findings"]
    assert texts(page, "#loop li") == [
        "60% computing",
        "25% waiting for input",
        "15% in Python between steps",
        "<1% communicating",
    ]
    widths = [part.bounding_box()["width"] for part in page.locator("#loop .bar i").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([0.6, 0.25, 0.148, 0.002], abs=0.002)
    assert "15.6 s on worker:0" in page.inner_text("#loop")
    assert "The rest of the job took 4.4 s" in page.inner_text("#loop")
    assert texts(page, "#findings code") == ["data.py:12", ".prefetch(2)"]
    assert texts(page, "#findings .advice") == ["Add .prefetch(2)."]


def test_no_findings_claims_nothing_more(show):
    report, steps = training()
    report.findings = []
    assert show(report, steps).inner_text("#findings") == "No findings"


def test_the_tables_show_layers_sources_and_the_time_between_steps(show):
    page = show(*training())
    assert first_row(page, "#layers") == {
        "Layer": "layer1",
        "Task": "worker:1",
        "Total": "6.5 ms",
        "Forward": "2 ms",
        "Backward": "4 ms",
        "Update": "500 µs",
        "Parameters": "3 MB",
        "Source": "model.py:7",
    }
    op, step = first_row(page, "#ops"), first_row(page, "#steps")
    assert op["Op"] == "layer1 backward gradient_tape/sequential/layer1/MatMul/MatMul_1 model.py:7"
    assert [step["Between"], step["Input"], step["Period"]] == ["3 ms", "5 ms", "26 ms"]
    assert step["Step"].endswith(" train.py:40")
    assert "scaled from 3 traced calls of 24 ms to the untraced mean of 18 ms" in page.inner_text("#tasks")
    assert "connect 0.0 s · import 0.0 s · job 7.0 s" in page.inner_text("#run")


def test_what_was_not_measured_is_left_out(show):
    page = show(*ring(2))
    assert page.locator("#loop, #layers, #metrics, #attempts, #failure").count() == 0
    assert "split is scaled" not in page.inner_text("#tasks")
    assert "only the top" not in page.inner_text("#ops")


def test_ops_are_filtered_by_every_word(show):
    page = show(*training())
    assert "only the top 3 of 1,203" in page.inner_text("#ops")
    for words, times, count in [
        ("MATMUL", ["4 ms", "2 ms"], "2 of 3"),
        ("worker:2 matmul", ["2 ms"], "1 of 3"),
        ("backward model.py decoder_inputs", ["4 ms"], "1 of 3"),
        (".*", [], "0 of 3"),
        ("", ["4 ms", "2 ms", "1 ms"], ""),
    ]:
        page.fill("#op-filter", words)
        assert (texts(page, "#ops tr:visible td:nth-child(2)"), page.inner_text("#op-matches")) == (
            times,
            count,
        )


def test_metrics_go_by_step_or_by_time_and_break_where_they_have_no_value(show):
    page = show(*training())
    assert texts(page, "#metrics dl > div") == ["loss 1.25 at step 600", "norm NaN or inf"]
    loss, norm = page.locator("#metric-charts svg").first, page.locator("#metric-charts svg").last
    for switch, last, share in (("By step", "step 600", 400 / 600), ("By time", "14 s", 10 / 13)):
        page.click(f"text={switch}")
        assert texts(page, "[aria-pressed=true]") == [switch]
        starts = "all => all.map(path => path.getPointAtLength(0).x)"
        first, _, final = loss.locator(".line").evaluate_all(starts)
        mark = loss.locator(".not-a-number").evaluate("mark => mark.getBBox().x + mark.getBBox().width / 2")
        assert (mark - first) / (final - first) == pytest.approx(share, abs=0.01)
        assert norm.locator(".not-a-number").is_visible()
        loss.focus()
        assert tip_after(page, "ArrowRight", "ArrowUp", "End") == f"loss\n1.25 at {last}"
        assert tip_after(page, "ArrowDown") == "NaN or inf at step 400 (11 s)"


def test_a_failure_links_to_the_logs_and_earlier_attempts_follow(show, tmp_path):
    report, steps = training()
    report.status, report.failure = "failed", Failure(worker(2), "exited with code 3")
    (tmp_path / "logs").mkdir()
    for name in ("worker-0.log", "worker-1.log", "worker-2.log", "worker-2.log.1"):
        (tmp_path / "logs" / name).touch()
    page = show(report, steps)
    order = page.eval_on_selector_all("section", "all => all.map(at => at.id)")
    assert order[:3] == ["failure", "attempts", "loop"]
    assert texts(page, ".logs > :has(a)") == ["worker:2 (older part) failed", "worker:0", "worker:1"]
    assert [link.get_attribute("href") for link in page.locator("a").all()] == [
        *(f"logs/worker-{name}" for name in ("2.log", "2.log.1", "0.log", "1.log")),
        "logs/worker-1.log#:~:text=launch%3A%20attempt%202%20begins",
    ]
    assert texts(page, "#tasks td:has(.failed)") == ["worker:2 failed"]
    page.click("#attempts summary")
    assert texts(page, "#attempts li") == [
        f"Attempt 1, after 7 s: {worker(1)} was killed by SIGKILL · log Details See dmesg. its last line"
    ]


def test_markup_stays_text_in_and_out_of_backticks(show):
    report, steps = ring(2, HOSTILE)
    report.findings = [Finding("any", HOSTILE, HOSTILE, f"{HOSTILE} `{HOSTILE}` \x1b `", HOSTILE)]
    report.layers = [LayerRow(HOSTILE, HOSTILE, 1, 1, 1, 1, HOSTILE)]
    report.metrics = [MetricRow(HOSTILE, 1, 1)]
    report.ops[0].layer = report.ops[0].source = HOSTILE
    page = show(report, steps)
    assert texts(page, "#findings code") == [HOSTILE, HOSTILE]
    assert page.inner_text(".advice") == f"{HOSTILE} {HOSTILE} \\x1b `"
    page.locator("#matrix .flow").first.hover()
    assert HOSTILE in tip(page)
    assert page.locator("img").count() == 0


def test_a_phone_fits_the_page_and_its_names(show):
    page = show(*training(), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert min(cell.bounding_box()["width"] for cell in page.locator("td.name").all()) > 150


def test_a_tap_shows_values_until_the_next(show):
    page = show(*training(), PHONE)
    page.tap("#timeline", position={"x": 90, "y": 38})
    assert tip(page).startswith("dense0 (MatMul)")
    page.locator("#matrix .flow").last.tap()
    assert tip(page).startswith("worker:7 to worker:0")
    page.locator("#metric-charts .line").last.tap(force=True)
    assert tip(page) == "loss\n1.25 at step 600"
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.tap("#steps h2")
    assert tip(page) is None


def test_a_pinch_zooms_the_timeline_and_a_finger_pans_it(show):
    page = show(*training(), PHONE)
    _, whole = in_view(page)
    swipe(page, [180, 240], [120, 300])
    start, span = in_view(page)
    assert span == pytest.approx(whole / 3)
    swipe(page, [300], [200])
    assert in_view(page)[0] > start
    assert in_view(page)[1] == pytest.approx(span)
    assert page.evaluate("visualViewport.scale") == 1


def test_a_mouse_drags_the_timeline_until_it_lets_go(show):
    page = show(*ring(4))
    page.click("#zoom-in")
    start, span = in_view(page)
    page.locator("#timeline").drag_to(page.locator("#timeline"), target_position={"x": 500, "y": 60})
    dragged = in_view(page)
    assert dragged[0] > start
    page.hover("#timeline")
    assert in_view(page) == dragged == [dragged[0], span]


def test_keys_read_the_timeline_and_the_matrix_and_sort_tables(show):
    page = show(*training())
    _, whole = in_view(page)
    page.focus("#timeline")
    assert tip_after(page, "ArrowRight").startswith("dense0 (MatMul)")
    assert tip_after(page, "ArrowRight").startswith("dense0: 5 kB")
    assert tip_after(page, "+", "+", *["ArrowDown"] * 7).startswith("dense7 (MatMul)")
    start, span = in_view(page)
    assert (span, start > whole / 2) == (whole / 4, True)
    assert tip_after(page, "Shift+ArrowLeft") is None
    assert in_view(page)[0] < start
    page.focus("#matrix")
    assert tip_after(page, "ArrowDown", "ArrowDown").startswith("worker:1 to worker:2")
    assert tip_after(page, "Escape") is None
    page.press("#ops button:text-is('Op')", "Space")
    assert first_row(page, "#ops")["Op"] == "dense/MatMul"


def test_tab_reaches_every_picture_and_shows_where_it_is(show):
    page = show(*training())
    page.evaluate("""window.stops = []; addEventListener("focusin", ({ target }) =>
        stops.push([target.id || target.localName, getComputedStyle(target).outline]))""")
    for _ in range(60):
        page.keyboard.press("Tab")
    stops = page.evaluate("stops")
    assert {"summary", "call", "timeline", "matrix", "svg", "op-filter"} <= {name for name, _ in stops}
    assert [name for name, outline in stops if "solid" not in outline] == []


def test_after_back_the_picker_and_the_timeline_show_the_same_call(show, tmp_path):
    page = show(*ring(2))
    assert in_view(page) == [0, 6000]
    page.select_option("#call", label="dense, call 4: 8 ms")
    (tmp_path / "other.html").write_text("<!doctype html>")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert (page.input_value("#call"), in_view(page)) == ("dense, call 4: 8 ms", [0, 8000])


@pytest.mark.parametrize("count", [7, 64])
def test_many_tasks_fit_the_page_with_every_label_and_figure(show, count):
    page = show(*ring(count))
    labels = [f"worker:{index}" for index in range(count)]
    assert texts(page, "#matrix [scope=col]") == texts(page, "#matrix [scope=row]") == labels
    assert texts(page, "#matrix .flow") == [f"{5 * (index + 1)} kB" for index in range(count)]
    lefts = "all => all.map(at => at.getBoundingClientRect().x)"
    first, *others = page.eval_on_selector_all("#matrix [scope=col]", lefts)
    assert page.eval_on_selector_all("#matrix .flow", lefts) == [*others, first]
    assert page.locator("#tasks tbody tr").count() == count
    assert page.locator("#timeline").bounding_box()["height"] < 900
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_a_pair_has_its_total_and_its_largest_tensor_has_its_own_size(show):
    report, steps = ring(2)
    report.transfers = [
        TransferRow(worker(0), worker(1), 9_000_000, 2, 12, "kernel", 4_000_000),
        TransferRow(worker(1), worker(0), None, 1, 1, "loss"),
    ]
    page = show(report, steps)
    page.locator("#matrix .flow").first.hover()
    assert tip(page).splitlines()[1:] == ["12 tensors, 9 MB in all, 2 ms", "Largest: kernel, 4 MB"]
    page.locator("#matrix .flow").last.hover()
    assert tip(page).splitlines()[1:] == ["1 tensor, size unknown, 1 ms", "Slowest: loss"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, scheme):
    contrasts = show(*training(), color_scheme=scheme).eval_on_selector_all("body *", CONTRASTS)
    assert "40 kB" in {text for _, text in contrasts}  # the matrix's strongest cell
    assert [(ratio, text) for ratio, text in contrasts if ratio < 4.5] == []


def test_notices_stand_with_the_findings_and_wrap(show):
    report, steps = training()
    cure = "so all train on the lead's batches, " * 8 + "and `.shard()` avoids that"
    report.findings, report.notices = [], [cure, "no step for 60 s\n  train.py:3"]
    page = show(report, steps, PHONE)
    assert texts(page, "#findings li") == [cure.replace("`", ""), "no step for 60 s Details"]
    assert "No findings" not in page.inner_text("#findings")
    assert page.locator("#notices ul").evaluate("list => list.scrollWidth === list.clientWidth")


def with_many_ops():
    report, steps = ring(12)
    report.ops = [OpRow(worker(at % 12), f"op{at}", "Add", "step", 1, 99 - at, 99 - at) for at in range(96)]
    return report, steps


def test_sorting_and_filtering_show_the_top_row(show):
    page = show(*with_many_ops())
    frame = page.locator("#ops .scroll")
    for change in (lambda: page.click("#ops button:text-is('Op')"), lambda: page.fill("#op-filter", "op")):
        assert frame.evaluate("frame => { frame.scrollTop = 900; return frame.scrollTop }") == 900
        change()
        assert frame.evaluate("frame => frame.scrollTop") == 0


def test_a_task_is_found_by_any_of_its_names_and_alone(show):
    page = show(*with_many_ops())
    whole = "/job:worker/replica:0/task:1/device:CPU:0"
    for name in ("worker:1", "/job:worker/task:1", "job:worker/task:1", "task:1", whole):
        page.fill("#op-filter", name)
        assert texts(page, "#ops tr:visible td:nth-child(6)") == ["worker:1"] * 8
    page.fill("#op-filter", "/job:worker")
    assert page.inner_text("#op-matches") == "96 of 96"


def test_the_ops_say_that_their_times_are_scaled(show):
    assert (
        "scaled to an untraced call: dense takes 18 ms untraced and 24 ms"
        in texts(show(*training()), "#ops")[0]
    )


def test_a_short_critical_path_is_listed_and_none_has_no_card(show):
    report, steps = training()
    report.critical_path = [PathRow(worker(0), "all_reduce", "transfer", 0.01)]
    page = show(report, steps)
    assert first_row(page, "#path")["Link"] == "all_reduce transfer"
    assert "The rest of the call is waiting for input" in page.inner_text("#path")
    report.critical_path = []
    assert show(report, steps).locator("#path").count() == 0


def test_the_tip_of_a_dense_matrix_follows_its_scrolling(show):
    report, steps = ring(16)
    pairs = [(one, other) for one in range(16) for other in range(16) if one != other]
    report.transfers = [TransferRow(worker(a), worker(b), 1000 * (a + 1), 1, 1, "x", 8) for a, b in pairs]
    page = show(report, steps)
    cell = page.locator("#matrix tbody tr").nth(5).locator(".flow").nth(1)
    cell.hover()
    assert tip(page).startswith("worker:5 to worker:1,")

    def scroll(top):
        page.locator("#matrix").evaluate("(frame, top) => { frame.scrollTop = top }", top)
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    scroll(96)
    assert tip(page).startswith("worker:8 to worker:1,")
    page.mouse.move(0, 0)
    page.focus("#matrix")
    assert tip_after(page, "ArrowUp", "ArrowUp", "ArrowUp").startswith("worker:5 to worker:1,")
    scroll(0)
    assert page.locator("#marker").bounding_box() == pytest.approx(cell.bounding_box(), abs=1)
    tip_after(page, *["ArrowUp"] * 5)
    scroll(96)
    assert tip(page) is None


@pytest.mark.parametrize("device", [DESKTOP, PHONE])
def test_every_x_axis_has_two_labels_that_do_not_touch(show, device):
    report, steps = training()
    spans = [(2, 3), (2, 9), (2, 19), (1, 49), (101, 199), (2, 64), (510, 990), (1_200_001, 1_999_999)]
    report.charts.metrics_by_step = {f"{a}-{b}": [(a, 1), (b, 2)] for a, b in spans}
    report.charts.metrics = {"seconds": [(5.1, 1), (9.9, 2)], "brief": [(10.01, 1), (10.04, 2)]}
    report.charts.not_a_number = {}
    for chart in show(report, steps, device).locator(".charts svg").all():
        boxes = chart.locator(".x").evaluate_all("all => all.map(at => at.getBoundingClientRect())")
        assert len(boxes) >= 2
        assert all(one["right"] < other["left"] for one, other in itertools.pairwise(boxes))


def test_a_line_number_never_wraps_on_a_phone(show):
    report, steps = training()
    report.layers = [LayerRow("x", worker(0), 1, 1, 1, 1, f"{'d' * at}/model.py:1234") for at in range(30)]
    report.ops = [OpRow(worker(0), "x", "Add", "step", 1, 1, 1, each.source) for each in report.layers]
    lines = """all => all.map((code) => {
        const text = [...code.querySelectorAll("span"), code][0].lastChild, range = new Range();
        range.setStart(text, text.length - 7);
        range.setEnd(text, text.length);
        return range.getClientRects().length;
    })"""
    assert set(show(report, steps, PHONE).eval_on_selector_all(".source", lines)) == {1}
