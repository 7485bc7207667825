"""Render the README's screenshot: the top of the report on the Adult forest."""

import shutil

import harness
from cases import CASES, split_in_half
from PIL import Image
from playwright.sync_api import sync_playwright

import leakmeter

SCREENSHOT_PATH = harness.BENCHMARK_DIRECTORY.parent / "docs/report.png"
BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FULL_DEFAULTS = {"case_name": "adult-forest"}
TINY_DEFAULTS = {"case_name": "adult-tree"}


def main() -> None:
    parser = harness.create_parser(__doc__)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    path = arguments.cache_directory / "report.png" if arguments.tiny else SCREENSHOT_PATH
    case = CASES[arguments.case_name]
    sets = split_in_half(case.sample_records(arguments.data_directory, 0))
    report = leakmeter.audit(case.create_model(0).fit(*sets[0]), *sets)
    with sync_playwright() as playwright:
        browser_path = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
        browser = playwright.chromium.launch(executable_path=browser_path, args=BROWSER_FLAGS)
        page = browser.new_page(viewport={"width": 1000, "height": 520}, device_scale_factor=1.5)
        page.set_content(report.to_html())
        page.screenshot(path=path)
    with Image.open(path) as screenshot:
        image = screenshot.convert("RGB").quantize(128)
    image.save(path, optimize=True)
    print(f"Wrote {path}: {image.width} x {image.height} pixels")


if __name__ == "__main__":
    main()
