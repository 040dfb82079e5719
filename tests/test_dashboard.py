"""The dashboard in a real browser."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import FIXTURES, browser_page, free_port, wait_for

from fedrobust.compat import streamlit_server as server

SHOTS = os.environ.get("SCREENSHOTS")  # a folder, to look at the pages


def test_the_lab_follows_its_controls_and_every_page_draws(detector_audit, plant_run, tmp_path):
    port, log = free_port(), tmp_path / "log"
    folders = [plant_run / "out/default/sites/a", detector_audit, FIXTURES / "study"]
    command = [sys.executable, "-m", "fedrobust", "dashboard", *folders, "--port", str(port)]
    (tmp_path / "bad.png").write_text("junk")
    with browser_page() as page, log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        from playwright.sync_api import expect

        expect.set_options(timeout=120_000)
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def shoot(name):
            if SHOTS:
                page.wait_for_timeout(2000)
                page.screenshot(path=Path(SHOTS) / f"{name}.png")

        def listening():
            return {c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == psutil.CONN_LISTEN}

        try:
            wait_for(listening, log.read_text)
            assert listening() == {"127.0.0.1"}
            page.goto(f"http://127.0.0.1:{port}")
            expect(page.get_by_text("The decision")).to_be_visible()
            images = page.get_by_test_id("stImage").locator("img")
            expect(images).to_have_count(4)
            before = [image.get_attribute("src") for image in images.all()]
            alike = page.get_by_text("The decision").inner_text()
            page.get_by_role("slider").press("ArrowRight")
            expect(page.get_by_text("Shifted: gaussian_blur 2")).to_be_visible()
            expect(images.nth(3)).not_to_have_attribute("src", before[3])  # a file's address is its content's hash
            assert images.nth(0).get_attribute("src") == before[0]
            expect(page.get_by_text("The decision")).not_to_have_text(alike)
            shoot("lab")

            page.locator("input[type=file]").set_input_files(tmp_path / "bad.png")
            expect(page.get_by_text("bad.png cannot be read")).to_be_visible()
            shoot("upload")
            page.locator("input[type=file]").set_input_files(plant_run / "plants/b/NG/n0.png")
            expect(page.get_by_text("The decision")).to_be_visible()

            page.get_by_text("Audits", exact=True).click()
            page.get_by_role("tab", name="Shifted images").click()
            expect(page.locator(".legendtext", has_text="<b>x").first).to_be_visible()
            shoot("audits")
            page.get_by_text("Studies", exact=True).click()
            expect(page.locator(".ytick", has_text="robust")).to_be_visible()
            shoot("studies")
            assert page.get_by_test_id("stException").count() == 0
        finally:
            process.terminate()
    assert all(url.startswith((f"http://127.0.0.1:{port}", "data:", "blob:")) for url in requests)
    assert "Traceback" not in log.read_text()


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
