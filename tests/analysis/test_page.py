import shutil

import pytest

from tests.logs.samples import EPOCH, allocated, inferred, made, released, save
from trt_async import events as ev

pytest.importorskip("trt_async.analysis.page")

MARKUP = '</script><img src=x onerror="window.ran=1"><a href="x">&lt;<b>%{y}'
SECTIONS = [
    *("Verdicts", "Findings", "Requests", "Memory over time", "Leaks by origin"),
    *("Latency", "Batch sizes", "Lanes", "Layer times"),
]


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
    """Opens the log's page. It must draw its charts with no error and no request."""
    tab, html, trouble = browser.new_page(), log.with_name("report.html"), []
    tab.on("request", lambda request: request.url == html.as_uri() or trouble.append(request.url))
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))

    def show(width=1280):
        assert cli("report", log, "-o", html).code == 0
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(html.as_uri())
        tab.locator(".chart:not(:has(.main-svg))").first.wait_for(state="detached")
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        return tab

    yield show
    tab.close()
    assert trouble == []


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_of_a_real_run_has_its_sections_in_order_and_fits(view, real, log, width):
    log.write_bytes(real)
    tab = view(width)
    assert tab.inner_text("h1") == "Passed"
    assert "no runtime proof" in tab.inner_text("header")
    assert tab.locator("h2").all_inner_texts()[:9] == SECTIONS
    assert "double.onnx · load" in tab.locator(".legendtext").all_text_contents()
    counted = tab.locator("section:has(h2:text-is('Latency')) .chart").evaluate(
        "chart => chart.data.map(bars => [bars.name, bars.y.reduce((a, b) => a + b)])"
    )
    assert counted == [["on a lane", 30], ["queued", 30]]


def test_markup_in_names_stays_text(view, log):
    body = [
        allocated(2, 4096, phase=MARKUP, origin=MARKUP),
        inferred(100, 5),
        ev.LayerTimed(1, 1, 1, MARKUP, 1.0),
        ev.Declined(1, "graph", MARKUP),
    ]
    save(log, made(*body, name=MARKUP, run=MARKUP, backend="tensorrt", gpu=MARKUP))
    tab = view(360)
    tab.locator(".chart").first.hover()
    assert tab.inner_text("h1") == "Failed"
    assert tab.locator("img, a").count() == 0
    assert tab.evaluate("window.ran") is None
    assert f"{MARKUP} · load" in tab.locator(".legendtext").all_text_contents()
    for section in tab.locator("section").all():
        assert MARKUP in section.text_content() or "Memory" in section.inner_text()


def test_a_watched_run_that_was_killed_says_what_it_cannot_show(view, log):
    body = [allocated(2, 4096, "", 0, origin="app.py:12"), inferred(40)]
    save(log, made(*body, mode="watch", ended=False))
    text = " ".join(view().inner_text("body").split())
    for words in ["the run has not ended", "app.py:12 – 4.0 KiB", "only counted"]:  # noqa: RUF001
        assert words in text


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
