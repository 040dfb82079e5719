"""The station's screen in a real browser, while parts arrive."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from helpers import browser_page, draw_frames, exposures, free_port, recorded, started, table, wait_for
from playwright.sync_api import expect

from fedrobust.core.parallel import repeating

pytestmark = pytest.mark.slow
SHOTS = os.environ.get("SCREENSHOTS")  # a folder, to look at the pages
SIZES = pytest.mark.parametrize("size", [(1400, 900), (768, 1024)], ids=["desktop", "tablet"])
NAMES = ["a/b", ":smile:", "[x](y)", "<b>x</b>"]
TOKEN = "correct-horse-battery"
expect.set_options(timeout=120_000)


class Station:
    def __init__(self, port, plant, page):
        self.address, self.page, self.problems = f"http://127.0.0.1:{port}", page, []
        self.client = httpx.Client(
            base_url=self.address, trust_env=False, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
        )
        self.frames = {
            name: exposures((plant / file).read_bytes())
            for name, file in (("good", "OK/00.png"), ("defective", "NG/n0.png"))
        }

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.client.get("/health").is_success

    def send(self, frame, source):
        content = next(self.frames[frame]) if isinstance(frame, str) else frame
        return self.client.post("/predict", content=content, params={"source": source}).json()

    def operator(self, name, size, view=""):
        page = self.page.context.browser.new_context(viewport={"width": size[0], "height": size[1]}).new_page()
        page.on("pageerror", self.problems.append)
        page.on("request", lambda r: r.url.startswith((self.address, "data:")) or self.problems.append(r.url))
        page.goto(f"{self.address}/{view}")
        page.get_by_label("Your name").fill(name)
        page.get_by_label("token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#account")).to_have_text(f"Sign out {name}")
        return page

    def parts_arriving(self):
        return repeating(lambda: self.send("defective", "meanwhile"), 0.3, "camera")


@pytest.fixture
def station(line_model, lesson_run, tmp_path):
    port = free_port()
    (tmp_path / "token").write_text(TOKEN)
    draw_frames(tmp_path / "samples/OK", 10, 14)
    draw_frames(tmp_path / "samples/OK", 31, 4, variant=2)
    draw_frames(tmp_path / "samples/NG", 11, 6, dot=True)
    flags = ["--model", line_model, "--output_dir", tmp_path / "line"]
    flags += ["--port", port, "--token_file", tmp_path / "token"]
    flags += ["--idle_seconds", 3, "--sample_passes", 1, "--samples", tmp_path / "samples", "--shifts", "00:00"]
    with started("serve", *flags) as process, browser_page() as page:
        station = Station(port, lesson_run / "plants/a", page)
        station.process = process
        wait_for(station.is_up, lambda: "it never answered")
        yield station
        assert not station.problems


def look(page, name):
    """No view is wider than the screen."""
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if SHOTS:
        page.screenshot(path=Path(SHOTS) / f"station_{name}_{width}.png")


@SIZES
def test_an_operator_watches_the_line_and_looks_back(station, size, tmp_path):
    page = station.operator("first shift", size)
    expect(page.locator(".verdict")).to_have_text("WAITING")
    for source in NAMES:
        station.send("good", source)
        expect(page.locator(".source")).to_have_text(source)
    reply = station.send("defective", "serial-4711")
    expect(page.locator(".verdict")).to_have_text("REJECT")
    expect(page.locator(".picture rect")).to_have_count(len(reply["boxes"]))
    expect(page.locator(".reason")).to_contain_text("of the threshold")
    expect(page.locator("[data-name='reject rate'] strong")).to_have_text("20.0%")
    assert page.locator("main b").count() == 0 and page.locator(".verdict").bounding_box()["height"] > 60
    look(page, "live")

    expect(page.locator("#alarms")).to_contain_text("The line has stopped")
    still = next(station.frames["good"])
    for serial in "12":
        station.send(still, serial)
    expect(page.locator("#alarms")).to_contain_text("The camera is frozen")
    look(page, "frozen")
    for number in range(55):
        station.send("defective", f"run-{number}")
    expect(page.locator("#alarms")).to_contain_text("Defects in a run")

    with station.parts_arriving():
        page.get_by_role("link", name="Search").click()
        for source in ("4711", *NAMES):
            page.get_by_label("Serial number").fill(source)
            page.keyboard.press("Enter")
            expect(page.locator("tbody tr")).to_have_count(1)
            expect(page.locator("tbody td").nth(2)).to_contain_text(source)
        page.reload()
        expect(page.locator("tbody td").nth(2)).to_have_text(NAMES[-1])
        with page.expect_download() as download:
            page.get_by_role("link", name="Export").click()
        assert [row["source"] for row in table(Path(download.value.path()))] == [NAMES[-1]]
        page.goto(f"{station.address}/#/search?source=run-")
        expect(page.locator("tbody tr")).to_have_count(50)
        look(page, "search")
        page.get_by_role("link", name="Older").click()
        expect(page.locator("tbody tr")).to_have_count(5)

    rows = recorded(tmp_path / "line")
    page.get_by_role("link", name="Charts").click()
    expect(page.locator(".total")).to_contain_text(
        f"{sum(row['decision'] == 'defective' for row in rows)} of {len(rows)} parts"
    )
    expect(page.locator(".places rect").first).to_be_visible()
    expect(page.get_by_role("cell", name="the camera is frozen")).to_be_visible()
    look(page, "charts")
    station.process.kill()
    expect(page.locator("#alarms")).to_contain_text("No connection")


@SIZES
def test_two_operators_review_at_once(station, size, tmp_path):
    passed, rejected = (station.send(frame, frame)["id"] for frame in ("good", "defective"))
    first, second = (station.operator(name, size, f"#/review/rejected/{rejected}") for name in ("<b>one", "two"))

    def marked(number):
        row = recorded(tmp_path / "line")[number - 1]
        return row["label"], row["label_kind"], row["marked_by"]

    with station.parts_arriving():
        expect(second.locator(".result")).to_have_text("Not marked yet.")
        first.get_by_label("Another kind").fill("<b>rust")
        first.keyboard.press("Enter")
        expect(first.locator(".result")).to_contain_text("Marked defective (<b>rust) by <b>one")
        expect(first.locator(".result")).to_be_in_viewport()
        second.keyboard.press("g")
        expect(second.locator(".result")).to_contain_text("yours is not saved. Marked defective (<b>rust) by <b>one")
        assert marked(rejected) == ("defective", "<b>rust", "<b>one")
        look(second, "conflict")
        second.get_by_role("button", name="Good").dblclick()
        expect(second.locator(".result")).to_contain_text("Marked good by two")
        second.keyboard.press("u")
        expect(second.locator(".result")).to_contain_text("Marked defective (<b>rust) by <b>one")

        first.get_by_role("link", name="A sample of passes").click()
        expect(first.locator(".source")).to_have_text("good")
        first.keyboard.press("1")
        expect(first.locator(".result")).to_contain_text("Marked defective (<b>rust)")
        first.keyboard.press("u")
        expect(first.locator(".result")).to_have_text("Not marked yet.")
        assert marked(passed) == (None, None, None)
        second.keyboard.press("n")
        expect(second.locator(".source")).to_have_text("meanwhile")
    assert [row["id"] for row in recorded(tmp_path / "line") if row["label"]] == [rejected]


def test_the_engineer_learns_sees_the_gate_and_rolls_back(station, tmp_path):
    page = station.operator("engineer", (768, 1024), "#/models")
    page.on("dialog", lambda dialog: dialog.accept())
    old = station.client.get("/health").json()["model_version"]
    page.get_by_role("button", name="Learn from the marks").click()
    expect(page.locator("pre")).to_contain_text("no decision is marked wrong")

    for path in draw_frames(tmp_path / "new variant", 30, 8, variant=2):
        number = station.send(path.read_bytes(), path.name)["id"]
        page.goto(f"{station.address}/#/review/any/{number}")
        expect(page.locator(".source")).to_have_text(path.name)
        expect(page.locator(".verdict")).to_have_text("REJECT")
        page.keyboard.press("g")
        expect(page.locator(".result")).to_contain_text("Marked good")
    page.get_by_role("link", name="Models").click()
    with station.parts_arriving():
        page.get_by_role("button", name="Learn from the marks").click()
        expect(page.locator("pre")).to_contain_text("8 false alarms join")
    assert f"has replaced {old}" in page.inner_text("pre")
    expect(page.locator("pre")).to_contain_text("defects passed")
    expect(page.locator("main h2")).not_to_contain_text(old)
    look(page, "models")
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("main h2")).to_have_text(f"Model {old}")


def test_watch_shows_the_screen_and_takes_no_frames_over_http(line_model, lesson_run, tmp_path):
    port = free_port()
    (tmp_path / "camera").mkdir()
    flags = ["--model", line_model, "--output_dir", tmp_path / "line", "--port", port, "--settle", 0]
    with started("watch", tmp_path / "camera", *flags) as process, browser_page() as page:
        station = Station(port, lesson_run / "plants/a", page)
        wait_for(station.is_up, lambda: "it never answered")
        page.goto(station.address)
        shutil.copy(lesson_run / "plants/a/NG/n0.png", tmp_path / "camera")
        expect(page.locator(".verdict")).to_have_text("REJECT")
        assert station.send("good", "")["decision"] == "error" and len(recorded(tmp_path / "line")) == 1
        process.terminate()
        assert process.wait(30) == 130
