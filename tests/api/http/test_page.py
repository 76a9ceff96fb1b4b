"""The web page, in headless Chromium. `serve/test_on_a_cluster.py` opens it through Ray."""

import json
import re

import pytest
from playwright.sync_api import expect

from greenroom.protocols.endpoints import CHAT
from greenroom.serve.http import gate
from support import media, recordings
from support.browsers import (
    HOSTILE,
    answered,
    ask,
    button,
    check_hostile,
    chromium,
    copied,
    give,
    opened,
    set_up,
)
from support.http_server import IDS, NAME, png, serving
from support.pipelines import eventually, noise

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
MARKDOWN = f"""# Title
3. *one*
4. `two`

| {" | ".join(["heading"] * 12)} |
{"|--:" * 12}|

{"unbroken" * 20}

{"> " * 40}deep

{"*" * 300}deeper{"*" * 300}

```python
{"wide = " * 30}1
```"""
STICKING_OUT = """[...document.querySelectorAll("header > *, article, footer *, :popover-open")]
    .filter((node) => {
        const { left, right, top, bottom } = node.getBoundingClientRect();
        const isTooHigh = !node.closest("main, #tray") && (top < 0 || bottom > innerHeight);
        return left < 0 || right > innerWidth || isTooHigh;
    })
    .concat([document.documentElement, scroller].filter((node) => node.scrollWidth > innerWidth))
    .map((node) => node.cloneNode().outerHTML)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_hostile_markdown_does_nothing_and_goes_back_to_the_model_as_written(browser, coder):
    with opened(browser, coder) as page, coder.model.saying(" ", HOSTILE):
        check_hostile(answered(ask(page, f"**Say** {MARKUP}")))
        expect(page.locator(".question")).to_have_text(f"**Say** {MARKUP}")

        expect(ask(page, "Again").locator(".note")).to_contain_text("from the cache")
        assert f"assistant\n{HOSTILE}" in coder.last_prompt()
        button(page, "New chat").click()
        answered(ask(page, "Anew"))
        assert HOSTILE not in coder.last_prompt()


def test_markdown_is_rendered_and_fits_a_phone_either_way_up(browser, coder):
    with opened(browser, coder) as page, coder.model.saying(MARKDOWN):
        set_up(page, "Longest answer", "")
        answer = answered(ask(page, "x" * 200))
        expect(answer.get_by_role("heading")).to_have_text("Title")
        expect(answer.locator("ol[start='3'] > li > :is(em, code)")).to_have_text(["one", "two"])
        expect(answer.get_by_role("columnheader").last).to_have_css("text-align", "right")

        # Without HTTPS, a page from another machine has no clipboard object.
        page.evaluate("navigator.clipboard.writeText = undefined")
        assert copied(button(answer, "Copy code")) == "wide = " * 30 + "1"

        page.get_by_label("Message").fill("A long draft\n" * 30)
        button(page, "Settings").click()
        for width, height in [(320, 568), (568, 320)]:
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate(STICKING_OUT) == []
            assert page.get_by_role("main").bounding_box()["height"] > height / 3


def test_thinking_is_folded_apart_from_the_answer_and_can_be_turned_off(browser, thinker):
    with opened(browser, thinker) as page:
        with thinker.model.saying("<think>", "Let me *see*.", "</think>", "Four."):
            answer = answered(ask(page, "Two and two?"))
        thought = answer.get_by_role("emphasis", include_hidden=True)
        expect(thought).to_be_hidden()
        answer.locator("summary").press("Enter")
        expect(thought).to_be_visible()
        assert copied(button(answer, "Copy answer")) == "Four."

        button(page, "Settings").click()
        page.get_by_label("Thinking").select_option("off")
        page.keyboard.press("Escape")
        with thinker.model.saying("4"):
            button(answer, "Regenerate").click()
            expect(answer.locator(".text")).to_have_text("4")
        expect(answer.locator("summary")).to_be_hidden()
    assert thinker.model.requests[-1].prompt.input_ids.count(IDS["</think>"]) == 1


def test_a_double_click_sends_once_and_the_answer_streams_until_it_is_stopped(browser, coder):
    coder.responses.clear()
    with opened(browser, coder) as page, coder.model.saying(*["la " * 30] * 1000):
        set_up(page, "Longest answer", "")
        page.get_by_label("Message").fill("Sing")
        button(page, "Send").dblclick()
        words = page.locator(".answer .text p")
        expect(words).to_contain_text("la la")

        words.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 5)")
        expect(words).not_to_have_text(words.inner_text())
        assert page.evaluate("getSelection().toString()") == "la la"

        button(page, "Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped")
        eventually(lambda: coder.responses.count((CHAT, 499)) == 1 and coder.model.is_idle())

        button(page, "Retry").click()
        expect(page.locator("[aria-busy=true]")).to_contain_text("la la")
        page.reload()
        expect(page.locator(".answer")).to_contain_text(re.compile("la la.*Stopped by a reload"))


def test_the_enter_that_ends_an_input_methods_word_sends_nothing(browser, coder):
    with opened(browser, coder) as page:
        draft = page.get_by_label("Message")
        draft.fill("東京")
        for as_chrome_or_safari_tells in ({"isComposing": True}, {"keyCode": 229}):
            draft.dispatch_event("keydown", {"key": "Enter", **as_chrome_or_safari_tells})
            assert draft.input_value() == "東京"


def test_a_reload_keeps_all_and_the_model_sees_what_is_on_screen(browser, vlm):
    with opened(browser, vlm) as page, vlm.model.saying("Noise."):
        set_up(page, "System prompt", "Be brief")
        page.route(f"**{CHAT}", lambda _: None, times=1)
        give(page, "drop", "it.png", "image/png", png(noise(32)))
        with page.expect_request(f"**{CHAT}"):
            ask(page, "First")
        page.keyboard.press("Escape")
        answered(ask(page, "Mistaken"))
        button(page, "Edit question").click()
        expect(page.get_by_label("Message")).to_have_value("Mistaken")
        give(page, "drop", "next.png", "image/png", png(noise(33)))
        page.get_by_label("Message").fill("Second")

        page.reload()
        button(page, "Send").click()
        answered(page.locator(".answer").last)
        expect(page.locator(".question .text")).to_have_text(["First", "Second"])
        expect(page.get_by_role("main")).to_contain_text("Be brief")
        widths = "images => images.map(image => image.naturalWidth)"
        assert page.locator(".question img").evaluate_all(widths) == [64, 64]
        assert len(vlm.model.requests[-1].prompt.media) == 2
        seen = re.findall("Be brief|First|Mistaken|Noise|Second", vlm.last_prompt())
        assert seen == ["Be brief", "First", "Second"]

        other = page.context.new_page()
        other.goto(vlm.url)
        expect(other.get_by_role("main")).to_contain_text(re.compile("to ask.*Be brief", re.S))
        assert other.locator(".question").count() == 0


def test_a_dead_or_stalled_server_is_named_and_can_be_tried_again(browser, coder):
    server = f"The server at 127.0.0.1:{coder.port}"
    half = {"choices": [{"delta": {"content": "Half"}}], "stages": {}}
    with opened(browser, coder) as page, coder.model.saying("Whole."):
        alert = page.get_by_role("alert")
        expect(page.get_by_role("option", name=NAME)).to_be_attached()  # its own call has ended
        page.clock.install()
        page.route("**/v1/models", lambda route: route.abort(), times=1)
        page.reload()
        expect(alert).to_contain_text(f"{server} cannot be reached")
        button(page, "Retry").click()

        page.route(f"**{CHAT}", lambda route: route.abort(), times=1)
        answer = ask(page, "Hello")
        expect(alert).to_have_text(f"{server} cannot be reached.")

        body = f"data: {json.dumps(half)}\n\n"
        page.route(f"**{CHAT}", lambda route: route.fulfill(body=body), times=1)
        button(page, "Retry").click()
        expect(answer).to_contain_text(f"Half{server} went away")

        page.route(f"**{CHAT}", lambda _: None, times=1)
        with page.expect_request(f"**{CHAT}"):
            button(page, "Retry").click()
        page.clock.fast_forward(10_000)
        expect(alert).to_contain_text(f"{server} is busy or stuck")
        page.route("**/health", lambda route: route.abort())
        page.clock.fast_forward(10_000)
        expect(alert).to_contain_text(f"{server} has stalled")

        button(page, "Retry").click()
        expect(answered(answer).locator(".text")).to_have_text("Whole.")
        assert (alert.count(), page.locator(".question").count()) == (0, 1)
    assert re.findall("Hello|Half", coder.last_prompt()) == ["Hello"]


def test_errors_name_the_file_or_the_setting(browser, omni, tmp_path):
    with opened(browser, omni) as page:
        alert, picture = page.get_by_role("alert"), png(noise(30))
        give(page, "drop", "notes.txt", "text/plain", b"words")
        expect(alert).to_have_text("notes.txt is not an image, a video or audio.")

        give(page, "drop", "good.png", "image/png", picture)
        for name, kind, content in [
            ("fake.png", "image/png", b"words"),
            ("cut.png", "image/png", picture[:200]),
            ("fake.wav", "audio/wav", b"words"),
        ]:
            give(page, "drop", name, kind, content)
            ask(page, "What is it?")
            expect(alert).to_have_text(re.compile(f"^{name}"))
            button(page, f"Remove {name}").click()

        size = gate.MAX_BODY_BYTES * 3 // 4  # which fills a body, in base64
        (large := tmp_path / "large.wav").write_bytes(bytes(size + 1))
        page.set_input_files("#files", large)
        ask(page, "What is it?")
        expect(alert).to_have_text(re.compile(f"^large.wav has .* may have {size >> 20} MiB"))
        button(page, "Remove large.wav").click()

        for label, value in [("Temperature", "3"), ("Longest answer", "9" * 12)]:
            set_up(page, label, value)
            ask(page, "What is it?")
            expect(alert).to_have_text(re.compile(f"^{label}"))
            page.keyboard.press("Escape")
            set_up(page, label, "1")
        assert page.locator(".question").count() == 0


def test_dropped_and_pasted_media_are_sent_and_their_time_is_shown(browser, omni, tmp_path):
    sound = recordings.write(tmp_path / "it.wav", media.sound(4000)).read_bytes()
    with opened(browser, omni) as page, omni.model.saying("Noise."):
        give(page, "paste", f"{MARKUP}.png", "image/png", png(noise(31)))
        give(page, "drop", "it.wav", "audio/wav", sound)
        answer = answered(ask(page, "What is it?"))

        stages = ["prepare", "vision encoder", "audio encoder", "embedding", "prefill", "decode"]
        timed = [re.compile(rf"{stage} [\d.]+ m?s") for stage in stages]
        expect(answer.locator(".legend li")).to_have_text(timed)
        widths = [part.bounding_box()["width"] for part in answer.locator(".bar span").all()]
        assert sum(widths) == pytest.approx(answer.locator(".bar").bounding_box()["width"], abs=12)
    modalities = [each.encoder.modality for each in omni.model.requests[-1].prompt.media]
    assert modalities == ["image", "audio"]


def test_a_key_is_asked_for_and_a_refused_message_is_kept(browser, vlm):
    with serving(vlm.model, api_key="sesame") as server, opened(browser, server) as page:
        page.get_by_label("API key").fill("wrong")
        button(page, "Unlock").click()
        expect(page.get_by_role("alert")).to_contain_text("not this server's key")
        page.get_by_label("API key").fill("sesame")
        button(page, "Unlock").click()

        ask(page, "x" * 600)
        expect(page.get_by_role("alert")).to_contain_text("the context holds 512")
        expect(page.get_by_label("Message")).to_have_value("x" * 600)
        answered(ask(page, "Hello"))


def test_each_recording_has_a_transcript_to_save_and_a_bad_one_harms_no_other(browser, whisper):
    english = recordings.REFERENCES / "english.wav"

    def transcribed(form):
        create = whisper.openai.audio.transcriptions.create
        return create(model=NAME, file=english, response_format=form)

    def saved(label):
        with page.expect_download() as download:
            button(good, f"Save {label}").click()
        return download.value.suggested_filename, download.value.path().read_text()

    with opened(browser, whisper) as page:
        give(page, "drop", "bad.wav", "audio/wav", b"words")
        give(page, "drop", english.name, "audio/wav", english.read_bytes())
        page.keyboard.press("Enter")
        bad, good = page.locator(".answer").first, page.locator(".answer").last
        expect(bad.get_by_role("alert")).to_contain_text("bad.wav")
        expect(good.locator(".note")).to_have_text("0:05 · English")

        page.reload()
        expect(good.locator(".legend")).to_contain_text("decode")
        said = [segment.text.strip() for segment in transcribed("verbose_json").segments]
        expect(good.locator("li .text")).to_have_text(said)
        expect(good.locator("li button").first).to_have_text("0:00")
        assert saved("text") == ("english.txt", "".join(f"{line}\n" for line in said))
        assert saved("SRT") == ("english.srt", transcribed("srt"))
        assert saved("VTT") == ("english.vtt", transcribed("vtt"))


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
