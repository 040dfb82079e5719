"""The dashboard in a real browser."""

import os
import re
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

import httpx
import psutil
import pytest
from helpers import FIXTURES, browser_page, free_port, inspector, started, wait_for
from PIL import Image
from playwright.sync_api import expect

from fedrobust import load_model
from fedrobust.compat import streamlit_server as server
from fedrobust.line.inspector import Frame

SHOTS = os.environ.get("SCREENSHOTS")  # a folder, to look at the pages
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def dashboard(detector_audit, plant_run, lesson_run, tmp_path_factory):
    """Yields the page, and a folder that it shows with a model and a line's record."""
    port, own = free_port(), tmp_path_factory.mktemp("dashboard")
    shutil.copytree(plant_run / "out/default/sites/a", own / "model")
    line = inspector(own / "model", own / "line")
    for path in (plant_run / "plants/a/OK/00.png", *sorted(plant_run.glob("plants/a/NG/*"))):
        line.inspect(Frame.decoded(f"<b>{path.name}", path.read_bytes()))
    folders, log = [own, lesson_run / "out", FIXTURES / "run", detector_audit, FIXTURES / "study"], own / "log"
    with (
        browser_page() as page,
        log.open("w") as file,
        started("dashboard", *folders, "--port", port, stdout=file, stderr=file) as process,
    ):
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def listening():
            return {c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == psutil.CONN_LISTEN}

        wait_for(listening, log.read_text)
        assert listening() == {"127.0.0.1"}
        page.goto(f"http://127.0.0.1:{port}")
        yield page, own
        assert page.get_by_test_id("stException").count() == 0
    assert all(url.startswith((f"http://127.0.0.1:{port}", "data:", "blob:")) for url in requests)
    assert "Traceback" not in log.read_text()


def shoot(page, name):
    if SHOTS:
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(SHOTS) / f"{name}_{page.viewport_size['width']}.png")


def assert_is_drawn_for(chart, width):
    """A chart that is shrunk much cannot be read."""
    expect(chart).to_be_visible()
    assert 0.65 * chart.evaluate("image => image.naturalWidth") < chart.bounding_box()["width"] <= width


def open_page(page, name):
    page.get_by_test_id("stRadio").get_by_text(name, exact=True).click()


@pytest.mark.slow
def test_every_page_works_wide_and_on_a_phone(dashboard):
    page, _ = dashboard
    frame = page.frame_locator("iframe")
    expect(frame.get_by_text("Should we federate?")).to_be_visible()  # it opens on what the folders hold
    for width in (1400, 380):
        page.set_viewport_size({"width": width, "height": 1700})
        open_page(page, "Runs")
        frame.get_by_label("Times its threshold").fill("1e12")
        expect(frame.locator("[name=escapes]").first).to_have_text("12 of 12 (100.0%)")
        shoot(page, "runs")

        open_page(page, "Audits")
        open_page(page, "Shifted images")
        expect(page.locator("img.chart").locator("visible=true").first).to_be_visible()
        shoot(page, "audits")
        open_page(page, "Studies")
        assert_is_drawn_for(page.get_by_role("img", name="escapes", exact=True), width)
        expect(page.get_by_text("Should we federate?")).to_be_visible()
        shoot(page, "studies")
        assert page.evaluate("document.querySelector('[data-testid=stMain]').scrollWidth") <= width


def choose(page, label, option):
    box = page.get_by_role("combobox", name=label)
    box.scroll_into_view_if_needed()  # scrolling would close its list
    page.wait_for_timeout(500)
    box.click()
    page.get_by_role("option", name=option).first.click()


def visit(page, width, /, **query):
    page.set_viewport_size({"width": width, "height": 1400})
    page.goto(f"{page.url.partition('?')[0]}?{urlencode(query)}")


@pytest.mark.slow
@pytest.mark.parametrize("width", [1400, 380])
def test_a_comparison_of_runs_keeps_its_choice_lines_up_and_has_an_address(dashboard, width):
    page, _ = dashboard
    visit(page, width, page="Runs")
    headings = page.frame_locator("iframe").get_by_role("heading", name="Try another threshold")
    choose(page, "Beside", "fixtures/run")
    expect(headings).to_have_count(2)
    left, right = (heading.bounding_box() for heading in headings.all())
    assert left["y" if width > 600 else "x"] == right["y" if width > 600 else "x"] and left != right
    shoot(page, "comparison")

    open_page(page, "Studies")
    expect(page.get_by_role("img", name="escapes", exact=True)).to_be_visible()
    choose(page, "Metric", "image AUROC")
    expect(page).to_have_url(re.compile("metric=image"))
    expect(page.get_by_role("img", name="image AUROC", exact=True)).to_be_visible()
    address = page.url
    open_page(page, "Runs")
    expect(headings).to_have_count(2)
    page.reload()
    expect(headings).to_have_count(2)
    page.goto(address)
    expect(page.get_by_role("img", name="image AUROC", exact=True)).to_be_visible()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1400, 380])
def test_the_lab_opens_a_lines_model_gives_a_refused_frame_no_verdict_and_returns_to_its_list(
    dashboard, plant_run, tmp_path, width
):
    page, own = dashboard
    visit(page, width, page="Live lab", model=min(own.glob("line/models/*")))
    verdict = page.get_by_role("heading", name="defective").or_(page.get_by_role("heading", name="good"))
    expect(verdict).to_have_count(2)
    Image.open(plant_run / "plants/a/NG/n0.png").crop((0, 0, 96, 60)).save(tmp_path / "cut.png")
    Image.new("RGB", (96, 96)).save(tmp_path / "blank.png")
    for name, cause in (("cut.png", "96 x 60"), ("blank.png", "is blank")):
        page.locator("input[type=file]").set_input_files(tmp_path / name)
        expect(page.get_by_text("No verdict")).to_contain_text(cause)
        expect(verdict).to_have_count(0)
    shoot(page, "refused")
    choose(page, "Image", "decision")
    expect(verdict).to_have_count(2)
    shoot(page, "lab_of_a_line")


@pytest.mark.slow
def test_it_answers_under_no_other_host_name(dashboard):
    for name, status in (("localhost", 200), ("rebound.invalid", 400)):
        assert httpx.get(dashboard[0].url, headers={"Host": name}, trust_env=False).status_code == status


@pytest.mark.slow
def test_the_lab_follows_its_controls_and_its_model_beside_a_damaged_audit(dashboard, plant_run):
    page, own = dashboard
    (own / "audit.json").write_text("{")
    visit(page, 1400, page="Live lab")
    expect(page.get_by_text(f"{own}/audit.json: not valid JSON")).to_be_visible()
    upload = page.get_by_test_id("stExpander").filter(has_text="Or your own image").locator("input[type=file]")
    upload.set_input_files(own / "audit.json")
    expect(page.get_by_text("audit.json: cannot be read as an image")).to_be_visible()
    upload.set_input_files(plant_run / "plants/a/NG/n0.png")
    images = page.get_by_test_id("stImage").locator("img")
    expect(images).to_have_count(4)
    expect(page.get_by_text("The decision")).to_be_visible()
    before, alike = (
        [image.get_attribute("src") for image in images.all()],
        page.get_by_text("The decision").inner_text(),
    )
    page.get_by_role("slider").press("ArrowRight")
    expect(page.get_by_text("Shifted: blur (Gaussian), severity 2")).to_be_visible()
    expect(images.nth(3)).not_to_have_attribute("src", before[3])  # a file's address is its content's hash
    assert images.nth(0).get_attribute("src") == before[0]
    expect(page.get_by_text("The decision")).not_to_have_text(alike)
    shoot(page, "lab")
    replace(load_model(own / "model"), threshold=777.0).save(own / "model")
    page.get_by_role("slider").press("ArrowRight")
    expect(page.get_by_text("777").first).to_be_visible()


def test_a_page_of_another_origin_makes_streamlit_look_nothing_up(monkeypatch):
    from streamlit import config
    from streamlit.web.server.server_util import is_url_from_allowed_origins

    def run(*_):
        assert not is_url_from_allowed_origins("http://elsewhere.invalid")
        assert config.get_option("browser.gatherUsageStats") is False

    monkeypatch.setattr(server.bootstrap, "run", run)
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("a socket was asked for"))
    server.serve(Path("script.py"), [], 8501)
