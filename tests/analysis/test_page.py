import re
import shutil

import pytest

from tests.logs.samples import (
    EPOCH,
    allocated,
    inferred,
    made,
    pipeline,
    released,
    save,
    split,
    stage,
)
from trt_async import events as ev
from trt_async.analysis.profile import profile_logs

page = pytest.importorskip("trt_async.analysis.page")

MARKUP = '</script><img src=x onerror="window.ran=1"><a href="x">&lt;<b>%{y}'
SECTIONS = [
    *("Findings", "Verdicts", "Requests", "Incidents", "Memory over time", "Leaks by origin"),
    *("Slow requests", "Latency", "Batch sizes", "Lanes", "Layer times"),
]
CUT_OFF = """[...document.querySelectorAll("section *")].filter(part => {
    if (part.closest("svg") && part.tagName != "text") return false;
    const box = part.getBoundingClientRect();
    const room = part.closest("svg, section").getBoundingClientRect();
    return box.width && (box.left < room.left - 1 || box.right > room.right + 1);
}).map(part => part.textContent)"""


def words_of(part):
    return " ".join(part.inner_text().split())


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # Nothing resolves, so that even a page that failed this test would reach nothing.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def view(browser, cli, log):
    """Opens the log's page on a touch screen. It must draw its charts with no error and no
    request, and nothing may be cut off."""
    tab, html, trouble = browser.new_page(has_touch=True), log.with_name("report.html"), []
    tab.on("request", lambda request: request.url == html.as_uri() or trouble.append(request.url))
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))

    def show(width=1280):
        assert cli("report", log, "-o", html).code == 0
        tab.set_viewport_size({"width": width, "height": 568})
        tab.goto(html.as_uri())
        tab.locator(".chart:not(:has(.main-svg))").first.wait_for(state="detached")
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate(CUT_OFF) == []
        return tab

    yield show
    tab.close()
    assert trouble == []


@pytest.mark.parametrize("width", [1280, 320])
def test_the_page_of_a_real_run_has_its_sections_in_order_and_fits(view, real, log, width):
    log.write_bytes(real)
    tab = view(width)
    assert tab.inner_text("h1") == "Passed"
    assert "no runtime proof" in tab.inner_text("header")
    # Whether the loop stalled depends on how busy the machine was.
    assert [h for h in tab.locator("h2").all_inner_texts() if h != "Event loop"] == SECTIONS
    assert "double.onnx · load" in tab.locator(".legend li").all_text_contents()
    counted = tab.locator("section:has(h2:text-is('Latency')) .chart").evaluate(
        "chart => chart.data.map(bars => [bars.name, bars.yaxis, bars.y.reduce((a, b) => a + b)])"
    )
    assert counted == [["total", "y", 30]]


def test_markup_in_names_stays_text(view, log):
    body = [
        allocated(2, 4096, phase=MARKUP, origin=MARKUP),
        inferred(100, 5),
        ev.LayerTimed(1, 1, 1, MARKUP, 1.0),
        ev.Declined(1, "graph", MARKUP),
    ]
    save(log, made(*body, name=MARKUP, run=MARKUP, backend="tensorrt", gpu=MARKUP))
    tab = view(320)
    tab.locator(".chart").first.hover()
    assert tab.inner_text("h1") == "Failed"
    assert tab.locator("img, a").count() == 0
    assert tab.evaluate("window.ran") is None
    assert f"{MARKUP} · load" in tab.locator(".legend li").all_text_contents()
    for section in tab.locator("section").all():
        assert MARKUP in section.text_content() or "Memory" in section.inner_text()


@pytest.mark.parametrize("width", [1280, 320])
def test_the_page_has_causes_priorities_stalls_and_host_memory(view, log, width):
    slow = split(2, compile=900, gpu=100, shapes={MARKUP: (3,)}, context=({MARKUP: MARKUP},))
    body = [ev.HostSampled(1 << 28), *split(1, gpu=50, priorities=(7,)), *slow]
    save(log, made(*body, ev.LoopStalled(20_000)))
    tab = view(width)
    text = words_of(tab.locator("main"))
    assert tab.locator("img, a").count() == 0
    assert "on a lane" not in text
    for words in [
        "The main cause is compile",
        "compile 90% gpu 10%",
        f"compiling for {MARKUP} [3]",
        f"2 {MARKUP}={MARKUP}",
        "priority 7",
        "The event loop had 1 stall, and the longest lasted at least 20.00 ms",
        "Host memory",
    ]:
        assert words in text


@pytest.mark.parametrize("width", [1280, 320])
def test_the_page_shows_a_pipelines_stages_as_text(view, log, width):
    stages = [stage(MARKUP, 0, 900, wait=700), stage("aside", 0, 9), stage("post", 900, 100)]
    whole = stage("whole", 0, 1000, kind="ensemble")
    crash = ev.InstanceChanged(MARKUP, 1, 0, "crashed", MARKUP)
    save(log, made(pipeline(whole, *stages, context={MARKUP: MARKUP}), crash))
    tab = view(width)
    assert tab.locator("img, a").count() == 0
    assert f"Add instances of {MARKUP}" in tab.inner_text(".remedy")
    assert "python / crash" in tab.inner_text("article")
    assert words_of(tab.locator(".stages .aside")) == "aside 9 µs"
    bar = tab.locator(".stages div").nth(1)
    waiting = bar.locator("i").nth(1).bounding_box()["width"] / bar.bounding_box()["width"]
    assert waiting == pytest.approx(0.7, abs=0.01)


def test_a_watched_run_that_was_killed_says_what_it_cannot_show(view, log):
    body = [allocated(2, 4096, "", 0, origin="app.py:12"), inferred(40)]
    save(log, made(*body, mode="watch", ended=False))
    text = words_of(view().locator("body"))
    for words in ["the run has not ended", "app.py:12 – 4.0 KiB", "only counted"]:  # noqa: RUF001
        assert words in text


def test_a_phone_shows_a_labelled_leak_at_once_and_scrolls_past_its_chart(view, log):
    leak = allocated(2, 4096, origin="app.py:12", request=7)
    save(log, made(allocated(3, 1 << 30), leak, inferred(9, 1, 1, 1), released(3)))
    tab = view(320)
    finding = tab.locator("article")
    facts = "Size 4.0 KiB Engine net Phase infer Origin app.py:12 Request 7"
    assert f"allocation 2 was live when its engine closed {facts}" in words_of(finding)
    assert (box := finding.bounding_box())["y"] + box["height"] <= 568
    assert tab.locator(".annotation-text").text_content() == "4.0 KiB leaked"
    assert "The usual (median) batch had 3 requests" in words_of(tab.locator("main"))

    chart = tab.locator(".chart").first
    chart.evaluate("chart => chart.scrollIntoView()")
    before, finger = tab.evaluate("scrollY"), tab.context.new_cdp_session(tab)
    for kind, y in [("touchStart", 250), ("touchMove", 200), ("touchMove", 100)]:
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 180, "y": y}]})
    tab.wait_for_function("before => scrollY > before", arg=before)


REASON = "The model is at fault. " * 8 + "Load it without max_batch."
NO_MEMORY = "2,048 bytes on top of 1,024 would pass memory_limit=2,000"
REFUSED = ev.Refused(1, 2048, 256, None, ev.Status.OUT_OF_MEMORY, NO_MEMORY, engine=1)
TWICE = ev.Released(1, 2, None, ev.Status.INVALID_STATE)
#: What the first screen must say of each.
TROUBLES = {
    "Size 4.0 KiB Engine net Phase infer Origin app.py:12 Events 8 Release each": [
        *(allocated(2, 4096, origin="app.py:12"), released(2), TWICE)
    ],
    "Load it without max_batch. Change the model": [ev.LoadFailed("a.onnx", REASON)],
    "memory_limit=2,000 Raise memory_limit": [REFUSED, ev.LoadFailed("a.onnx", f"no: {NO_MEMORY}")],
    "An inference of net failed 3 times 0 bytes are lacking Raise memory_limit": [
        inferred(9, 1),
        *(
            inferred(9, 1, status=ev.Status.OUT_OF_MEMORY, diagnostic=f"{n} bytes are lacking")
            for n in range(3)
        ),
    ],
    "There are at least 19 more like it, which makes 900.1 MiB. Size 900.0 MiB": [
        *(allocated(n, 4096) for n in range(2, 27)),
        allocated(27, 900 << 20),
    ],
}


@pytest.mark.parametrize("words", TROUBLES)
def test_a_phones_first_screen_says_where_the_trouble_was_and_what_to_do(view, log, words):
    save(log, made(*TROUBLES[words]))
    first = view(320).locator("article").first
    assert words in words_of(first)
    assert (box := first.bounding_box())["y"] + box["height"] <= 568


def test_the_page_says_what_it_has_and_what_it_leaves_out(view, log):
    body = [ev.EngineOpened(n, f"other{n}") for n in range(2, 9)]
    body += [e for n in range(2, 9) for e in split(n, gpu=9, engine=n)]
    body += [allocated(2, 1 << 20), released(2), ev.Pinned((3, 4), 1 << 20), ev.Unpinned((3, 4))]
    body += [*split(10, 11, 12, 13, gpu=9), *split(14, gpu=9), *split(15, gpu=9)]
    body += [ev.Dropped(1, 16, "invalid"), ev.MemorySampled(0, 0, 9, 9)]
    save(log, made(*body))
    tab = view()
    text = words_of(tab.locator("main"))
    for words in [
        "net, other2, other3",
        "Refused by net: 1 invalid.",
        "The largest part then was 1.0 MiB for net · infer.",
        "batch had 1 request, and the largest had 4. The usual request was in a batch of 4.",
    ]:
        assert words in text
    assert text.count("And 2 more engines") == 4
    lines = tab.locator(".chart").evaluate_all(
        "all => all.flatMap(c => c.data).map(t => [t.name, [t.line?.shape, Math.max(...t.y)]])"
    )
    assert dict(lines)["reserved by the pool"] == ["hv", 9]
    assert (dict(lines)["pinned pool"][1], round(dict(lines)["peak"][1])) == (2, 1025)


def test_the_page_says_what_an_old_log_cannot_tell(source):
    assert "The log is in format 1" in source(made(inferred(9, 1), format=1))


def test_the_page_follows_the_dark_theme(view, log):
    save(log, made(inferred(9, 1)))
    tab, shades = view(), []
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        for part, paint in [("section", "backgroundColor"), (".ytick text", "fill")]:
            colour = tab.locator(part).first.evaluate(f"part => getComputedStyle(part).{paint}")
            shades.append("light" if int(re.findall(r"\d+", colour)[1]) > 128 else "dark")
    assert shades == ["light", "dark", "dark", "light"]


def test_links_lead_from_a_finding_to_its_run_and_on_to_the_others(view, log):
    save(log, made(allocated(2, 9), run=MARKUP), made(inferred(9, 1), run="b"))
    tab = view(320)
    assert tab.locator("img, a:not([href^='#'])").count() == 0
    tab.click("article a")
    assert MARKUP in tab.inner_text(":target nav")
    tab.click(":target nav >> text=Newer")
    assert "Run b" in tab.inner_text(":target nav")
    tab.click(":target nav >> text=All runs")
    assert tab.inner_text(":target h2") == "Verdicts"


@pytest.fixture
def source(log, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", str)
    return lambda *runs: page.render(*profile_logs([save(log, *runs)]))


@pytest.mark.parametrize(
    "body",
    [
        [],
        [ev.Dropped(1, 1, "cancelled")],
        [ev.Dropped(1, 1, "closed")],
        [inferred(9, 1, status=ev.Status.RUNTIME_ERROR)],
        [ev.LoadFailed("a.plan", "no")],
    ],
)
def test_a_run_that_answered_nothing_is_never_green(source, body):
    html = source(made(*body))
    assert '<header class="inconclusive">' in html
    assert "badge passed" not in html
    assert 'class="run unanswered"' in html


def test_answers_in_one_run_do_not_hide_another_that_gave_none(source):
    good = made(inferred(9, 1), run="b")
    html = source(made(ev.Dropped(1, 1, "expired")), good)
    assert "<h1>Passed, but 1 run answered nothing</h1>" in html
    assert "<h1>Passed</h1>" in source(made(), good)  # A build, say, is asked nothing.


def test_only_a_watched_run_is_called_a_watched_program(source):
    assert "watched" not in source(made(inferred(40)))
    assert "of a watched program" in source(made(inferred(40), mode="watch"))


def test_peak_memory_says_how_much_it_leaves_out(source):
    samples = [ev.MemorySampled(0, 0, 0, size << 20) for size in (700, 600)]
    assert "That reached <b>700.0 MiB</b>" in source(made(*samples))


def test_a_page_stays_small_whatever_the_log_holds(cli, log):
    def body():
        for n in range(450):
            name = f"{n} {'<' * 300}"
            yield from (ev.EngineOpened(n + 2, name), ev.LayerTimed(1, n % 7 + 2, 1, name, 1.0))
            yield from (allocated(2 * n + 2, 7**9 + n, engine=n + 2), released(2 * n + 2))
            yield allocated(2 * n + 3, 7**7 + n, phase=name, engine=n + 2)
            yield inferred(n**3, *range(n % 40 + 1), lane=n, engine=n % 7 + 2)

    runs = [made(*body(), run=str(n), start=EPOCH + n) for n in range(13)]
    assert cli("report", save(log, *runs), "-o", log.with_name("page")).code == 0
    assert log.with_name("page").stat().st_size < 10_000_000


@pytest.mark.parametrize("width", [1280, 320])
def test_the_page_shows_which_engines_were_resident(view, log, width):
    out, back = ev.PagedOut(1, 2, 4096, 1), ev.PagedIn(1, 2, 4096, 1)
    save(log, made(allocated(2, 4096, "load"), out, back, out, released(2), name=MARKUP))
    row = view(width).locator("section:has(h2:text-is('Paging')) td").all_text_contents()
    assert row == [MARKUP, "4.0 KiB", "1 time", "50%"]
