"""Headless Chromium on a local file, with nothing else to reach."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1320,1000"
)


def launch():
    options = webdriver.ChromeOptions()
    options.binary_location = PROGRAM
    for flag in [*FLAGS.split(), *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def show(browser, path):
    """Open a report, and wait until its last chart is drawn. The page may log no error, such as a blocked request."""
    browser.get(path.resolve().as_uri())
    WebDriverWait(browser, 60, 0.02).until(lambda _: browser.execute_script("return document.body.dataset.drawn"))
    assert browser.get_log("browser") == []
    return browser


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )
