"""The web page, in headless Chromium."""

import base64
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from greenroom.protocols.endpoints import CHAT
from support import media, recordings
from support.http_server import NAME, png, serving
from support.pipelines import eventually, noise

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
GIVE_FILE = """([how, name, type, content]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(content), c => c.charCodeAt(0))], name, {type}));
    const event = how === "drop"
        ? new DragEvent(how, {dataTransfer: files, bubbles: true, cancelable: true})
        : new ClipboardEvent(how, {clipboardData: files, bubbles: true, cancelable: true});
    document.querySelector("#draft").dispatchEvent(event);
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback])


@contextmanager
def opened(browser, server):
    """It must ask no other host for anything, and its scripts must not fail."""
    urls, errors = [], []
    with browser.new_page() as page:
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
    assert [url for url in urls if not url.startswith((server.url, "data:"))] == errors == []


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".answer").last


def give(page, how, name, kind, content):
    expect(page.locator("#model")).to_have_text(NAME)
    page.evaluate(GIVE_FILE, [how, name, kind, base64.b64encode(content).decode()])


def test_a_chat_shows_markup_as_text_and_remembers_its_turns(browser, coder):
    with opened(browser, coder) as page, coder.model.saying(MARKUP):
        expect(ask(page, f"Say {MARKUP}").locator(".note")).to_contain_text("written")
        expect(page.locator(".text")).to_have_text([f"Say {MARKUP}", MARKUP])
        assert (page.locator(".text *").count(), page.title()) == (0, "greenroom")

        expect(ask(page, "Again").locator(".note")).to_contain_text("from the cache")
        page.get_by_role("button", name="New chat").click()
        expect(ask(page, "Anew").locator(".note")).to_contain_text("written")
    decode = coder.model.driver.builder.tokenizer.compiled.decode
    prompts = [decode(request.prompt.input_ids) for request in coder.model.requests[-2:]]
    assert [prompt.count(MARKUP) for prompt in prompts] == [2, 0]


def test_an_answer_streams_until_it_is_stopped(browser, coder):
    coder.responses.clear()
    with opened(browser, coder) as page, coder.model.saying(*["la " * 30] * 1000):
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Longest answer").fill("")
        answer = ask(page, "Sing")
        expect(answer).to_contain_text("la la")
        page.get_by_role("button", name="Stop").click()
        expect(answer.locator(".note")).to_have_text("Stopped")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        eventually(lambda: (CHAT, 499) in coder.responses and coder.model.is_idle())


def test_the_model_sees_the_questions_on_screen_and_no_others(browser, vlm):
    with opened(browser, vlm) as page:
        held = []
        page.route(f"**{CHAT}", lambda route: held.append(route), times=2)
        give(page, "drop", "it.png", "image/png", png(noise(32)))
        with page.expect_request(f"**{CHAT}"):
            stopped = ask(page, "First")
        page.get_by_role("button", name="Stop").click()
        expect(stopped.locator(".note")).to_have_text("Stopped")

        with page.expect_request(f"**{CHAT}"):
            ask(page, "Lost")
        page.get_by_label("Message").fill("Typed meanwhile")
        eventually(lambda: page.title() and len(held) == 2)
        held[1].abort()
        expect(page.get_by_label("Message")).to_have_value("Lost\n\nTyped meanwhile")

        with vlm.model.saying("Noise."):
            expect(ask(page, "Second").locator(".note")).to_contain_text("written")
        expect(page.locator(".question .text")).to_have_text(["First", "Second"])
    prompt = vlm.model.requests[-1].prompt
    text = vlm.model.driver.builder.tokenizer.compiled.decode(prompt.input_ids)
    assert (len(prompt.media), "First\n\nSecond" in text, "Lost" in text) == (1, True, False)


def test_dropped_and_pasted_media_are_sent_and_their_time_is_shown(browser, omni, tmp_path):
    sound = recordings.write(tmp_path / "it.wav", media.sound(4000)).read_bytes()
    with opened(browser, omni) as page, omni.model.saying("Noise."):
        give(page, "drop", "notes.txt", "text/plain", b"words")
        expect(page.get_by_role("alert")).to_have_text("notes.txt is neither an image nor audio.")
        give(page, "drop", "wrong.png", "image/png", png(noise(30)))
        page.get_by_label("Remove wrong.png").click()
        give(page, "paste", f"{MARKUP}.png", "image/png", png(noise(31)))
        give(page, "drop", "it.wav", "audio/wav", sound)
        answer = ask(page, "What is it?")
        expect(answer.locator(".note")).to_contain_text("written")

        stages = ["prepare", "vision encoder", "audio encoder", "embedding", "prefill", "decode"]
        timed = [re.compile(rf"{stage} [\d.]+ m?s") for stage in stages]
        expect(answer.locator(".legend li")).to_have_text(timed)
        widths = [part.bounding_box()["width"] for part in answer.locator(".bar span").all()]
        assert sum(widths) == pytest.approx(answer.locator(".bar").bounding_box()["width"], abs=12)
        assert page.locator(".question img").evaluate("image => image.naturalWidth") == 64
    modalities = [each.encoder.modality for each in omni.model.requests[-1].prompt.media]
    assert modalities == ["image", "audio"]


def test_a_key_is_asked_for_and_a_refused_message_is_kept(browser, vlm):
    with serving(vlm.model, api_key="sesame") as server, opened(browser, server) as page:
        page.get_by_label("API key").fill("wrong")
        page.get_by_role("button", name="Unlock").click()
        expect(page.get_by_role("alert")).to_contain_text("not this server's key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Unlock").click()

        expect(ask(page, "x" * 600)).to_contain_text("the context holds 512")
        expect(page.get_by_label("Message")).to_have_value("x" * 600)
        expect(ask(page, "Hello").locator(".note")).to_contain_text("written")


def test_a_speech_model_transcribes(browser, whisper):
    english = recordings.REFERENCES / "english.wav"
    said = whisper.openai.audio.transcriptions.create(model=NAME, file=english).text
    with opened(browser, whisper) as page:
        give(page, "drop", english.name, "audio/wav", english.read_bytes())
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".answer .text")).to_have_text(said)
        expect(page.locator(".legend")).to_contain_text("decode")


def test_a_page_on_another_origin_cannot_make_it_work(browser, coder, vlm):
    vlm.responses.clear()
    with browser.new_page() as page:
        page.goto(f"{coder.url}/health")
        body = '{"messages": [{"role": "user", "content": "Hello"}]}'
        post = (
            "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        )
        page.evaluate(post, [vlm.url + CHAT, body])
    eventually(lambda: vlm.responses == [(CHAT, 403)])
