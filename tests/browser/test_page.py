"""The timeline of a job whose rank 2 is late, as a browser shows it.

PICTURE may name a file for a screenshot, such as docs/timeline.png.
"""

import os
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

JOB = """
import array, sys, time, allfold
with allfold.init(name=sys.argv[1]) as world:
    buffers = [array.array("f", bytes(size)) for size in (1 << 10, 1 << 14, 1 << 18, 1 << 22)]
    for step in range(8):
        time.sleep(0.035 if world.rank == 2 else 0.015)
        for buffer in buffers:
            world.all_reduce(buffer)
        for buffer in buffers:
            world.all_to_all(buffer)
"""
MARKUP = '</script><img src=x onerror="document.title=1"><!--'


def allfold(*arguments, **environment):
    command = [sys.executable, "-m", "allfold", *arguments]
    subprocess.run(command, env={**os.environ, **environment}, check=True, timeout=60)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for option in ("--headless", "--no-sandbox", "--window-size=1200,760"):
        options.add_argument(option)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as browser:
        yield browser


def show(browser, folder, name, lost_rank=None):
    allfold("run", "-n", "4", "--", sys.executable, "-c", JOB, name, ALLFOLD_TRACE=str(folder))
    for file in folder.glob(f"*-{lost_rank}.jsonl"):
        file.unlink()
    allfold("trace", folder, "--output", folder / "page.html")
    browser.get((folder / "page.html").as_uri())
    assert browser.execute_script("return document.body.dataset.drawn") == "yes"
    assert browser.get_log("browser") == []
    return lambda id: browser.find_element("id", id)


def point_at(browser, element, x, y):
    """The tip for a place, which is counted from the element's corner."""
    x, y = x - element.size["width"] // 2, y - element.size["height"] // 2
    ActionChains(browser, 0).move_to_element_with_offset(element, x, y).perform()
    return browser.find_element("id", "tip").text


def test_the_late_rank_shows_in_every_chart(browser, tmp_path):
    by_id = show(browser, tmp_path, "world")
    if picture := os.environ.get("PICTURE"):
        browser.find_element("tag name", "body").screenshot(picture)
    assert by_id("summary").text.startswith("256 calls of 4 ranks") and not by_id("notes").text
    assert by_id("verdict").text.startswith("Most was for rank 2 ")
    assert "all-reduce" in by_id("series").text and "all-to-all" in by_id("series").text
    first_row = [point_at(browser, by_id("timeline"), x, 32) for x in range(500, 700, 10)]
    assert any("all-reduce" in tip and " for rank 2 " in tip for tip in first_row), first_row
    cell = point_at(browser, by_id("waits"), 58 + 170, 30)
    assert cell.startswith("rank 0 ") and " for rank 2 " in cell


def test_the_timeline_zooms_and_comes_back(browser, tmp_path):
    timeline = show(browser, tmp_path, "world")("timeline")

    def picture():
        return browser.execute_script("return arguments[0].toDataURL()", timeline)

    whole = picture()
    ActionChains(browser).scroll_from_origin(ScrollOrigin(timeline, 0, 0), 0, -400).perform()
    assert picture() != whole
    ActionChains(browser).double_click(timeline).perform()
    assert picture() == whole


def test_names_stay_text_and_a_missing_rank_is_noted(browser, tmp_path):
    by_id = show(browser, tmp_path, MARKUP, lost_rank=1)
    assert MARKUP in by_id("notes").text and "missing the trace of rank 1" in by_id("notes").text
    assert browser.title == "allfold timeline" and not browser.find_elements("tag name", "img")
