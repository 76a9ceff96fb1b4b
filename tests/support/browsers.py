"""The web page in headless Chromium, and what a user does there."""

import base64
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
HOSTILE = """<script>document.title=1</script><img src=x onerror="document.title=2">
[a](javascript:document.title=3) [b](&#x6A;avascript:x) [c](data:text/html,x) [d](//a.test)
![e](http://a.test/e) ![f](/metrics) **[g](http://a.test/g)**
```"><i>
</pre>&lt;
```"""

_GIVE_FILE = """([how, name, type, content]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(content), c => c.charCodeAt(0))], name, {type}));
    const event = how === "drop"
        ? new DragEvent(how, {dataTransfer: files, bubbles: true, cancelable: true})
        : new ClipboardEvent(how, {clipboardData: files, bubbles: true, cancelable: true});
    document.querySelector("#draft").dispatchEvent(event);
}"""
_REPORT_POLICY = """addEventListener("securitypolicyviolation", (event) => {
    throw new Error(`only the policy stopped ${event.blockedURI}`);
})"""

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK])


@contextmanager
def opened(browser, server):
    """It must ask no other host for anything, nor need its policy, and no script may fail."""
    urls, errors = [], []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.add_init_script(_REPORT_POLICY)
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
    assert [url for url in urls if not url.startswith((server.url, "data:"))] == errors == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".answer").last


def answered(answer):
    expect(answer.locator(".note")).to_contain_text("written")
    return answer


def give(page, how, name, kind, content):
    expect(page.locator("#composer")).to_be_visible()
    page.evaluate(_GIVE_FILE, [how, name, kind, base64.b64encode(content).decode()])


def set_up(page, label, value):
    button(page, "Settings").click()
    page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")


def copied(control):
    control.click()
    expect(control).to_have_text("Copied")
    return control.page.evaluate("navigator.clipboard.readText()")


def check_hostile(answer):
    """`HOSTILE` is all there to read and to copy, and two links to the web are all that acts."""
    text = answer.locator(".text")
    expect(text).to_contain_text(HOSTILE.partition("\n")[0])
    expect(text).to_contain_text("[a](javascript:document.title=3)")
    tags = text.locator("*").evaluate_all("nodes => nodes.map(node => node.localName)")
    assert set(tags) == {"p", "br", "a", "strong", "div", "span", "button", "pre", "code"}
    links = text.locator("a").evaluate_all("links => links.map(a => [a.text, a.href, a.rel])")
    apart = "noopener noreferrer"
    assert links == [["Image: e", "http://a.test/e", apart], ["g", "http://a.test/g", apart]]
    assert answer.page.title() == "greenroom"
    assert copied(button(answer, "Copy code")) == "</pre>&lt;"
    assert copied(button(answer, "Copy answer")) == HOSTILE
