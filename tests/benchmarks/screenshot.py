"""Retakes docs/pictures/page.png, given the URL of a server on an idle machine.

It should serve SmolVLM first, and any second model, so that the picture shows the choice.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PICTURES = Path(__file__).parents[2] / "docs" / "pictures"
QUESTIONS = ["What is in this picture? Describe it in one sentence.", "What colour are its eyes?"]
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def chat(page, picture, questions):
    page.get_by_role("button", name="New chat").click()
    page.set_input_files("#files", PICTURES / picture)
    for question in questions:
        page.get_by_label("Message").fill(question)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".note").last).to_contain_text("written", timeout=300_000)


def main(url):
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK])
        page = browser.new_page(viewport={"width": 920, "height": 800}, device_scale_factor=1.5)
        page.emulate_media(reduced_motion="reduce")
        page.goto(url)
        expect(page.get_by_label("Message")).to_be_visible()
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Image detail").select_option("low")
        page.keyboard.press("Escape")
        chat(page, "coffee.png", QUESTIONS[:1])  # the first request loads the encoder's weights
        chat(page, "cat.png", QUESTIONS)
        page.screenshot(path=PICTURES / "page.png")


if __name__ == "__main__":
    main(sys.argv[1])
