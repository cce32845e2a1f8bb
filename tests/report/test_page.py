"""The report, in a real Chromium."""

import base64
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from iff_fcu_app import api
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.report.heatmaps import Heatmaps
from tests.support.helpers import CLINICS, do, edit, here, of_clinic, write_clinic

SITE = "<img src=x onerror=alert(1)>{{7*7}}"
OTHER, LABEL = "$\\nope{$ 北京", "</td><script>alert(2)</script>"
REFERENCE = '"><style>*{display:none}</style>'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table = write_clinic(tmp_path_factory.mktemp("clinic"))
    edit(
        table, lambda text: text.replace(CLINICS[0], SITE).replace(CLINICS[2], OTHER).replace("benign", LABEL)
    )
    request = (f"unlearn.site={SITE}", f"unlearn.reference='{REFERENCE}'", "marker.sites=[*]")
    do(
        "run",
        table.parent / "run",
        *of_clinic(table),
        *request,
        "audit.retrains=3",
        "audit.min-count=2",
        report=True,
    )
    return table.parent / "run"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


def opened(browser, file, width=900):
    page, happenings = browser.new_page(offline=True, viewport={"width": width, "height": 800}), []
    for event in ("dialog", "console", "pageerror"):
        page.on(event, lambda what: happenings.append(what))
    page.on("request", lambda request: happenings.append(request.url))
    page.goto(file.as_uri())
    assert [each for each in happenings if not str(each).startswith("data:")] == [file.as_uri()]
    return page


def test_it_opens_offline_by_itself_with_the_verdict_first_and_names_as_text(browser, run, tmp_path):
    page, audit = opened(browser, api.report(run, out=tmp_path / "alone.html")), api.status(run).audit
    assert page.inner_text("h1") == page.title() == f"Removal of {SITE}"
    assert page.locator("h2").first.inner_text() == f"Verdict: {audit.verdict}"
    assert page.locator("#verdict li").all_inner_texts() == audit.reasons
    assert "cannot prove it" in page.inner_text("#basis") and REFERENCE in page.inner_text("#record")
    assert (
        page.locator("script, body style").count() == 0 and LABEL in page.locator(".grid").last.inner_text()
    )
    assert page.locator("td.word").count() == len(audit.checks)

    plots = page.eval_on_selector_all("img", "images => images.map(i => [i.id, i.naturalWidth > 0, i.src])")
    assert [plot[:2] for plot in plots] == [
        [id, True] for id in ("deciding", "describing", "effects", "cost", "curves")
    ]
    svg = ElementTree.fromstring(base64.b64decode(plots[2][2].partition(",")[2]))
    assert OTHER in svg.itertext() and not svg.findall(".//{*}script")


@pytest.mark.parametrize(("media", "width"), [("print", 670), ("screen", 360)])
def test_it_fits_a_sheet_of_paper_and_a_phone(browser, run, media, width):
    page = opened(browser, run / "report.html", width)
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if media == "print":
        assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 7


def test_a_comparison_and_a_sweep_get_a_plot_and_a_table_each(browser, run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    comparison, _ = here(api.compare, run, sites=SITE, methods=["finetune", "fukd"])
    (run / "tables" / "sweep-notes.json").write_text("{}")  # the user's own
    here(api.sweep, run, sites=SITE, methods="finetune", vary="recover.rounds=0,1")
    page = opened(browser, comparison.report, 670)
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 670
    for name, words in (("compare", ["finetune", "Cost: seconds"]), ("sweep-rounds", ["recover.rounds"])):
        svg = ElementTree.fromstring(
            base64.b64decode(page.get_attribute(f"#{name}", "src").partition(",")[2])
        )
        assert set(words) <= set(svg.itertext())
    with_verdicts = page.locator(".sheet", has_text="Verdict").first.locator("tr > :last-child")
    assert with_verdicts.all_inner_texts()[-2:] == [comparison.rows[2].verdict, "skipped"]
    assert f"Leaving: {SITE}." in page.inner_text("body") and page.locator("script").count() == 0


def test_a_run_with_no_request_has_no_verdict_and_shows_no_small_count(browser, trained):
    page = opened(browser, api.report(trained))
    assert page.locator("h2").first.inner_text() == "No verdict"
    sites = RunFolder(trained).manifest().sites.values()
    counts = [sum(split[label] for split in site.counts.values()) for site in sites for label in range(10)]
    cells = page.locator(".grid td").all_inner_texts()
    assert [cell == "<10" for cell in cells] == [count < 10 for count in counts]
    assert all(cell.endswith("0") for cell in cells)


def test_of_a_large_federation_the_largest_parts_and_the_leaving_site_are_shown():
    sites = {
        f"s{n}": SiteRecord(digest="", counts={"train": [n * c for c in range(100)]}) for n in range(1, 61)
    }
    heatmaps = Heatmaps(list(map(str, range(100))), sites, "s1").counts(10)
    assert [name for grid in heatmaps for name in grid.classes] == list(map(str, range(76, 100)))
    assert list(heatmaps[0].rows) == ["s1", *(f"s{n}" for n in range(22, 61))]
