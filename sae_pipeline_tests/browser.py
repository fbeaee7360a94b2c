"""Headless Chromium that reaches only files and this machine."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _is_remote(url):
    parts = urlsplit(url)
    return parts.scheme not in ("file", "data", "blob", "about") and parts.hostname not in ("127.0.0.1", "localhost")


@contextmanager
def page(width=1400, height=900):
    """A Playwright page. Its `errors` lists uncaught script errors, and its `blocked` the remote URLs it asked for."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        try:
            context = browser.new_context(viewport={"width": width, "height": height}, service_workers="block")
            opened = context.new_page()
            opened.errors, opened.blocked = [], []
            opened.on("pageerror", lambda error: opened.errors.append(str(error)))
            context.route(_is_remote, lambda route: (opened.blocked.append(route.request.url), route.abort()))
            opened.set_default_timeout(120_000)
            yield opened
        finally:
            browser.close()
