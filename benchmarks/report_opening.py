"""How long a report takes to open from disk in headless Chromium, until its table shows examples."""

import argparse
import shutil
import statistics
import time
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="a report's folder")
    url = (parser.parse_args().report / "index.html").absolute().as_uri()
    times = []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for _ in range(5):
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(url)
            page.wait_for_selector("tbody tr:last-child td:last-child > *")
            times.append(time.perf_counter() - start)
        print(f"{page.inner_text('header p')}\nmedian {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    main()
