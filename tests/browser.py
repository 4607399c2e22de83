"""A real Chromium. A test module gets it with `pytest_plugins = ["browser"]`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, file, width=1200, scheme="light"):
        self.driver.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride",
            {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False},
        )
        self.driver.execute_cdp_cmd(
            "Emulation.setEmulatedMedia",
            {"features": [{"name": "prefers-color-scheme", "value": scheme}]},
        )
        self.driver.get("about:blank")
        self.requests(), self.complaints()  # Reading a log empties it.
        self.driver.get(Path(file).resolve().as_uri())

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def each(self, selector, expression):
        """The value of an expression of `element`, for each element that matches."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{matches}.map(element => {expression})")

    def texts(self, selector):
        return self.each(selector, "element.innerText")

    def rectangles(self, selector):
        return self.each(selector, "element.getBoundingClientRect().toJSON()")

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def rows(self, selector):
        """The texts of the cells in each row of a table's body."""
        return self.each(f"{selector} tr:has(td)", "[...element.cells].map(cell => cell.innerText)")

    def is_wider_than_window(self):
        return self.evaluate("document.documentElement.scrollWidth > window.innerWidth")

    def squeezed(self, selector):
        """The texts that wrap at fewer than six letters a line."""
        lines = (
            "Math.round(element.offsetHeight / parseFloat(getComputedStyle(element).lineHeight))"
        )
        counted = self.each(selector, f"[element.innerText, {lines}]")
        return [text for text, count in counted if count > 1 and len(text) / count < 6]

    def requests(self):
        """The addresses that the open page has asked for, its own among them."""
        log = self.driver.get_log("performance")
        events = (json.loads(entry["message"])["message"] for entry in log)
        sent = (e["params"] for e in events if e["method"] == "Network.requestWillBeSent")
        return [request["request"]["url"] for request in sent]

    def complaints(self):
        """The console's messages, which would report a blocked request or malformed SVG."""
        return [entry["message"] for entry in self.driver.get_log("browser")]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium  # Given both paths, selenium downloads nothing.
    for flag in (*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium has no sandbox for root.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    options.unhandled_prompt_behavior = "dismiss and notify"  # A dialog fails the next command.
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Browser(driver)
