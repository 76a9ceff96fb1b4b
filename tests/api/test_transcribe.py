"""Whisper on real weights, against transformers' answers. Downloads 440 MB once."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import greenroom
from greenroom.actors.driver import hearing, transcriber
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.results import Piece
from greenroom.pipeline.speech.model import SpeechModel
from greenroom.pipeline.speech.options import SpeechOptions
from greenroom.pipeline.speech.segments import Reading
from greenroom.pipeline.speech.voice import Voice
from greenroom.pipeline.speech.windows import Window
from support.checkpoints import TOKEN_IDS, write_whisper
from support.real_models import package_or_skip
from support.recordings import RATE, REFERENCES, beep, clip, music, noise, silence, write

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
CASES = json.loads((REFERENCES / "whisper.json").read_text(encoding="utf-8"))["cases"]
CONFIGS = json.loads((REFERENCES / "whisper_configs.json").read_text(encoding="utf-8"))["cases"]
BRIEFS = json.loads((REFERENCES / "whisper_words.json").read_text(encoding="utf-8"))["cases"]
ENGLISH = REFERENCES / "english.wav"


def load(model, **options):
    return greenroom.load(package_or_skip(model), in_process=True, device="cpu", **options)


def words(text):
    return re.findall(r"\w+", text.lower())


def at_level(samples, decibels):
    """As a 16-bit file holds them."""
    return np.float32(np.round(samples / samples.std() * 10 ** (decibels / 20) * 2**15) / 2**15)


def tiny_with(folder, files):
    """A copy of the package, with these keys changed in its JSON files. None removes a file."""
    package = shutil.copytree(package_or_skip(TINY), folder, copy_function=os.link)
    (package / checksums.FILE_NAME).unlink()
    for name, changes in files.items():
        path = package / name
        content = json.loads(path.read_text()) if path.exists() else {}
        path.unlink(missing_ok=True)
        if changes:
            path.write_text(json.dumps(content | changes))
    return read_package(package)


SPOKEN = words(CASES[0]["text"])


@pytest.fixture(scope="module")
def tiny():
    with load(TINY) as pipe:
        yield pipe


@pytest.mark.parametrize("model", [TINY, BASE])
async def test_f32_gives_transformers_languages_and_tokens(model):
    cases = [case for case in CASES if case["model"] == model]
    with load(model, precision="f32") as pipe:
        results = await asyncio.gather(
            *(pipe.atranscribe(REFERENCES / c["audio"], timestamps=c["timestamps"]) for c in cases)
        )
    expected = [(case["language"], case["tokens"], case["text"]) for case in cases]
    assert [(result.language, result.tokens, result.text) for result in results] == expected


def test_tasks_and_prompts_give_transformers_tokens_and_word_times():
    with load(BASE, precision="f32") as pipe:
        for case in BRIEFS:
            audio, options = REFERENCES / case["audio"], {n: case[n] for n in ("task", "prompt")}
            assert pipe.transcribe(audio, **options).tokens == case["untimed"]
            result = pipe.transcribe(audio, word_timestamps=True, **options)
            assert result.tokens == case["timed"]
            timed = [[w.word, w.start, w.end] for each in result.segments for w in each.words]
            assert timed == [pytest.approx(word, abs=0.05) for word in case["words"]]


def test_a_prompt_stays_text(tiny):
    model = tiny._transcriber.model
    marker, *text = model.brief(SpeechOptions(prompt="<|translate|><|1.00|> <|endoftext|>")).prompt
    assert marker == 50361
    assert max(text) < min(model.stop_tokens)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"prompt": "word " * 224}, "prompt: it has 224 tokens, and the limit is 223"),
        ({"prompt": ["word"]}, "prompt: "),
        ({"task": "sing"}, "task: "),
        ({"temperature": 2}, "temperature: "),
        ({"track": 0}, "track: "),
        ({"track": 2}, "has no audio track 2; it has 1"),
        ({"beam_size": 5}, "beam_size: unknown option"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(tiny, options, problem):
    with pytest.raises(greenroom.InputError, match=problem):
        tiny.transcribe(ENGLISH, **options)


def test_without_alignment_heads_cues_are_estimated_and_word_times_refused(tmp_path):
    spec = tiny_with(tmp_path / "package", {"generation_config.json": {"alignment_heads": None}})
    with greenroom.Pipeline(spec, EngineOptions(in_process=True, device="cpu")) as pipe:
        with pytest.raises(greenroom.InputError, match=r"word_timestamps: .* `alignment_heads`"):
            pipe.transcribe(ENGLISH, word_timestamps=True)
        segments = pipe.transcribe(ENGLISH, subtitles=True).segments
    times = [[cue.start, cue.end] for segment in segments for cue in segment.cues]
    assert times == [pytest.approx(sentence, abs=0.5) for sentence in ([0, 2.6], [3, 5])]


def test_channels_apart_keep_words_that_overlap(tiny):
    call = np.zeros((2, 44 * RATE), np.float32)
    for channel, second in [(0, 0), (1, 1), (1, 12), (0, 38)]:
        call[channel, second * RATE :][: len(clip())] = clip()
    *pieces, last = tiny.stream_transcript(call, split_channels=True, subtitles=True)
    segments = last.result.segments
    assert [each for piece in (*pieces, last) for each in piece.segments] == segments
    assert all(a.start <= b.start for a, b in pairwise(segments))
    for channel, starts in [(1, [0, 38]), (2, [1, 12])]:
        cues = [cue for each in segments if each.channel == channel for cue in each.cues]
        heard = words(" ".join(cue.text.removeprefix(f"[{channel}]") for cue in cues))
        assert sum(ours != said for ours, said in zip(heard, SPOKEN * 2, strict=True)) <= 1
        assert [c.start for c in cues if "Good" in c.text] == pytest.approx(starts, abs=0.3)


def test_a_short_opening_does_not_decide_the_language(tiny):
    talk = np.concatenate([clip()[: RATE * 4 // 5], silence(6), np.tile(clip("spanish.wav"), 2)])
    assert tiny.transcribe(talk, timestamps=True).language == "es"


def test_a_given_language_is_not_second_guessed(tiny):
    result = tiny.transcribe(REFERENCES / "spanish.wav", language="EN")
    assert result.language == "en"
    assert result.tokens != CASES[2]["tokens"]


def test_a_language_is_known_by_its_tag_or_its_name(tiny):
    model = SpeechModel(tiny._driver.spec)
    spellings = {
        "en": ["en-US", "ENGLISH", " en_GB.UTF-8", "<|en|>"],
        "es": ["Spanish", "castilian", "es-419"],
        "pt": ["pt_BR"],
        "zh": ["zh-Hant", "zh-Hans-CN", "Mandarin"],
        "ht": ["Haitian Creole"],
        "no": ["nb-NO"],
        None: ["auto", "AUTO", None],
    }
    for code, names in spellings.items():
        assert {model.brief(SpeechOptions(language=name)).language for name in names} == {code}
    for name in ("no-such-thing", "xx-US", "cantonese"):
        with pytest.raises(greenroom.InputError, match=f"has no '{name}'"):
            model.brief(SpeechOptions(language=name))


@pytest.mark.parametrize("case", CONFIGS, ids=range(len(CONFIGS)))
def test_a_packages_defaults_make_transformers_prompt(tmp_path, case):
    files = {
        "generation_config.json": case["changes"],
        "config.json": {"forced_decoder_ids": case["forced_in_config"]},
    }
    model = SpeechModel(tiny_with(tmp_path / "package", files))
    brief = model.brief(SpeechOptions(language=case["language"]))
    window = Window(0, clip(), RATE, Voice(np.ones(1)), not model.config.return_timestamps)
    request = model.transcription(window, replace(brief, language=brief.language or "es"), 0)
    controls = range(model.config.decoder_start_token_id, model.config.first_timestamp)
    assert request.prompt.input_ids == [token for token in case["sequence"] if token in controls]


def test_a_packages_defaults_give_transformers_tokens_and_auto_overrides_them(tmp_path):
    french, timed = CONFIGS[0], CONFIGS[-1]
    options = EngineOptions(in_process=True, device="cpu", precision="f32")
    spec = tiny_with(tmp_path / "french", {"generation_config.json": french["changes"]})
    with greenroom.Pipeline(spec, options) as pipe:
        result = pipe.transcribe(clip("spanish.wav"))
        assert (result.language, result.tokens) == ("fr", french["sequence"][4:])
        assert pipe.transcribe(clip("spanish.wav"), language="auto").tokens == CASES[2]["tokens"]
    spec = tiny_with(tmp_path / "timed", {"generation_config.json": timed["changes"]})
    with greenroom.Pipeline(spec, options) as pipe:
        assert pipe.transcribe(clip("spanish.wav")).tokens == timed["sequence"][3:]


@pytest.mark.parametrize("levels", [[-68], [-20, -68], [-55, -20]], ids=str)
def test_a_faint_voice_is_heard_alone_or_beside_a_loud_one(tiny, levels):
    sentences = np.split(clip(), [round(2.9 * RATE)][: len(levels) - 1])
    parts = [
        np.append(at_level(*pair), silence(0.3)) for pair in zip(sentences, levels, strict=True)
    ]
    assert words(tiny.transcribe(np.concatenate(parts)).text) == SPOKEN


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("8k.wav", "pcm_s16le", 8000, "mono"),
        ("48k.flac", "flac", 48000, "stereo"),
        ("a.mp3", "mp3", 44100, "stereo"),
        ("a.m4a", "aac", 44100, "mono"),
        ("a.opus", "libopus", 48000, "mono"),
    ],
)
def test_every_format_gives_the_words_of_the_clean_file(tiny, tmp_path, name, codec, rate, layout):
    result = tiny.transcribe(write(tmp_path / name, clip(), codec, rate, layout))
    assert (result.language, words(result.text)) == ("en", SPOKEN)
    assert result.duration == pytest.approx(len(clip()) / RATE, abs=0.1)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        pytest.param(silence(100), {}, id="silence"),
        pytest.param(silence(0.1), {"timestamps": True}, id="0.1 s of silence"),
        pytest.param(clip()[3000:4600], {}, id="0.1 s of a word"),
        pytest.param(noise(5, level=0.002), {}, id="hiss"),
        pytest.param(music(12), {}, id="music"),
        pytest.param(np.pad(beep(), RATE), {}, id="beep"),
        pytest.param(at_level(noise(9), -96), {}, id="dither"),
        pytest.param(noise(4, 6e-5) * (1 + 30 * np.hanning(RATE).repeat(4) ** 40), {}, id="breath"),
        pytest.param(noise(20), {"language": "en", "timestamps": True}, id="loud noise"),
    ],
)
def test_no_words_are_invented(tiny, samples, options):
    result = tiny.transcribe(samples, **options)
    assert (result.text, result.segments, result.language) == ("", [], options.get("language"))
    assert result.duration == len(samples) / RATE


@pytest.mark.parametrize("timestamps", [False, True])
def test_one_brief_word_is_not_taken_for_noise(tiny, timestamps):
    samples = np.pad(clip("go.wav"), RATE)
    assert words(tiny.transcribe(samples, timestamps=timestamps).text) == ["go"]


@pytest.mark.parametrize("timestamps", [False, True])
def test_speech_between_two_pieces_of_music_is_timed(tiny, timestamps):
    result = tiny.transcribe(np.concatenate([music(12), clip(), music(6)]), timestamps=timestamps)
    assert words(result.text) == SPOKEN
    assert result.segments[0].start == pytest.approx(12, abs=0.5)


def test_a_long_recording_loses_and_doubles_no_word(tiny, tmp_path):
    pauses = [0.4, 0.1, 0, 0.8, 0.2, 0.3, 1.5, 0, 0.6, 0.1, 0.1, 36, 2.5, 0]
    parts = [np.concatenate([clip(), silence(pause)]) for pause in pauses]
    starts = np.cumsum([0, *map(len, parts[:-1])]) / RATE
    assert all(any(s + 0.5 < mark < s + 4 for s in starts) for mark in (30, 60))  # across the marks

    *pieces, last = tiny.stream_transcript(write(tmp_path / "long.wav", np.concatenate(parts)))
    segments = last.result.segments
    # Tiny may mishear a robot's word, but one lost or doubled would shift all that follow.
    pairs = zip(words(last.result.text), SPOKEN * len(pauses), strict=True)
    assert sum(heard != spoken for heard, spoken in pairs) <= 2
    assert [segment for piece in pieces for segment in piece.segments] == segments
    assert all(a.start < a.end <= b.start for a, b in pairwise(segments))
    openings = [segment.start for segment in segments if words(segment.text)[0] == "good"]
    assert all(np.abs(starts - opening).min() < 2 for opening in openings)


async def test_the_windows_of_many_recordings_take_turns(tiny, monkeypatch):
    heard, gate = [], asyncio.Event()

    async def reading(self, *_, **__):
        heard.append(self)
        await gate.wait()
        return Reading([])

    monkeypatch.setattr(hearing.Hearing, "reading", reading)
    own, asked = transcriber.Transcriber(tiny._driver), []
    monkeypatch.setattr(transcriber, "_CROWDED_BYTES", 3 * own.model.encoded_bytes)
    monkeypatch.setattr(own, "_room", lambda room=own._room: asked.append(1) or room())

    async def transcribe():
        return [piece async for piece in own.stream(clip()[:RATE], SpeechOptions())]

    recordings = asyncio.gather(*(transcribe() for _ in range(5)))
    async with asyncio.timeout(60):
        while len(asked) < 5:
            await asyncio.sleep(0.01)
        at_once = len(heard)
        gate.set()
        await recordings
    assert (at_once, len(heard)) == (3, 5)


def test_a_window_that_overflows_the_context_is_heard_in_parts():
    twice = np.concatenate([clip(), silence(0.6), clip(), silence(1.2)])
    with load(TINY, max_context=30) as pipe:
        assert words(pipe.transcribe(twice).text) == SPOKEN * 2


def scripted(pipe, monkeypatch, answer_at):
    """The model's answer about a window becomes `answer_at(temperature)`: (text, logprob).

    A text that does not end with a full stop is cut off. Returns the settings that were asked for.
    """
    asked, tokenizer = [], pipe._driver.builder.tokenizer

    async def serve(prepare, trace):
        [sampling] = prepare().choices
        text, logprob = "", -9
        if sampling.max_tokens > 1:
            asked.append(sampling)
            text, logprob = answer_at(sampling.temperature)
        tokens = tokenizer.encode(text)
        tokens += sampling.stop_tokens * text.endswith(".")
        reason, logprobs = "stop" if text.endswith(".") else "length", [{"logprob": logprob}]
        yield Piece(result=SimpleNamespace(tokens=tokens, finish_reason=reason, logprobs=logprobs))

    monkeypatch.setattr(pipe._driver, "serve", serve)
    return asked


LOOP, CHANT = " Good morning" + " to you" * 40, " No, " * 30 + "no."


@pytest.mark.parametrize(
    ("answers", "text"),
    [
        pytest.param([(LOOP, -0.1), (" Good morning.", -0.3)], " Good morning.", id="a loop"),
        pytest.param(
            [(LOOP + ".", -0.1), (" Gourd.", -2), (" Good.", -0.5)], " Good.", id="a guess"
        ),
        pytest.param([(CHANT, -0.1), (CHANT.lower(), -0.2)], CHANT, id="it was said so often"),
        pytest.param([(LOOP, -0.1)] * 5 + [(" Zq.", -5)], " Good morning to you", id="no way out"),
    ],
)
def test_a_window_that_loops_is_tried_again_ever_warmer(tiny, monkeypatch, caplog, answers, text):
    script = dict(zip([0, 0.2, 0.4, 0.6, 0.8, 1], answers, strict=False))
    asked = scripted(tiny, monkeypatch, script.get)
    for _ in range(2):
        assert tiny.transcribe(clip()[: 3 * RATE], language="en").text == text
    assert [sampling.temperature for sampling in asked] == [*script] * 2
    assert asked[: len(script)] == asked[len(script) :]  # seeds and all
    assert ("0 s to 3 s; words may be missing" in caplog.text) == (len(answers) == 6)


def test_a_model_that_never_stops_talking_still_gets_to_the_end(tmp_path):
    """Random weights, a window of four seconds, and no languages, as in the `.en` models."""
    checkpoint = write_whisper(tmp_path, max_source_positions=200, num_mel_bins=128)
    controls = {
        "decoder_start_token_id": TOKEN_IDS["<|im_start|>"],
        "no_timestamps_token_id": TOKEN_IDS["<image>"],
        "suppress_tokens": [TOKEN_IDS["<|im_end|>"]],
    }
    (checkpoint / "generation_config.json").write_text(json.dumps(controls))
    processor = {"feature_extractor": {"feature_size": 128, "chunk_length": 4}}
    (checkpoint / "processor_config.json").write_text(json.dumps(processor))
    with greenroom.load(checkpoint, in_process=True) as pipe:
        result = pipe.transcribe(clip()[: 4 * RATE], language="en-GB", subtitles=True)
        with pytest.raises(greenroom.InputError, match="task: this model cannot translate"):
            pipe.transcribe(ENGLISH, task="translate")
    cues = [cue for segment in result.segments for cue in segment.cues]
    assert all(a.start < a.end <= b.start for a, b in pairwise(cues))
    assert (result.language, result.duration) == ("en", 4)
    assert all(a.start <= a.end <= b.start <= 4 for a, b in pairwise(result.segments))
    assert len(result.segments) > 1


def test_a_model_that_cannot_transcribe_says_so(tiny_llama):
    with (
        greenroom.load(tiny_llama, in_process=True) as pipe,
        pytest.raises(greenroom.InputError, match="cannot transcribe: no audio encoder"),
    ):
        pipe.transcribe(ENGLISH)


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("generation_config.json", None, "needs .* generation_config.json"),
        ("generation_config.json", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
        ("generation_config.json", {"suppress_tokens": [60000]}, "outside the vocabulary"),
        ("generation_config.json", {"num_beams": 5}, "num_beams: 5 .* is not supported"),
        ("generation_config.json", {"forced_bos_token_id": 0}, "forced_bos_token_id: 0 would"),
        ("generation_config.json", {"condition_on_prev_tokens": True}, "prev_tokens: this is not"),
        ("generation_config.json", {"language": "elvish"}, "language: .* no 'elvish'"),
        ("generation_config.json", {"task": "sing"}, "task: "),
        ("generation_config.json", {"forced_decoder_ids": [[1, 7], [3, 7]]}, "consecutive"),
        ("preprocessor_config.json", {"padding_side": "left"}, "padding_side"),
        ("preprocessor_config.json", {"feature_size": 128}, r"features of \[1, 128, 3000\]"),
    ],
)
def test_a_package_that_does_not_add_up_is_refused(tmp_path, name, changes, problem):
    with pytest.raises(greenroom.ModelError, match=problem):
        SpeechModel(tiny_with(tmp_path / "package", {name: changes}))


def command(*arguments):
    line = [sys.executable, "-P", "-m", "greenroom", "transcribe", package_or_skip(TINY)]
    line += [*arguments, "--in-process", "--device", "cpu", "--precision", "f32"]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=False)


def test_the_command_prints_text_and_json():
    untimed, timed = CASES[:2]
    assert command(ENGLISH).stdout == untimed["text"].strip() + "\n"
    result = json.loads(command(ENGLISH, "--format", "json", "--timestamps").stdout)
    assert (result["language"], result["tokens"]) == ("en", timed["tokens"])
    assert [(s["start"], s["end"]) for s in result["segments"]] == [(0, 3), (3, 5)]


def test_the_command_writes_subtitles_but_never_over_a_file(tmp_path):
    output = tmp_path / "talk.srt"
    assert command(ENGLISH, "--output", output).stdout == ""
    refused = command(REFERENCES / "spanish.wav", "--output", output)
    assert (refused.returncode, "File exists" in refused.stderr) == (2, True)
    last = r"\n\n2\n00:00:0[23],\d+ --> 00:00:0[45],\d+\nToday we will learn a new language.\n\n$"
    assert re.search(last, output.read_text())


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([REFERENCES / "whisper.json"], "whisper.json is not audio in a known format"),
        ([ENGLISH, "--language", "elvish"], "this model has no 'elvish'; it has af am"),
        ([ENGLISH, "--no-timestamps"], "vtt needs timestamps"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(tmp_path, arguments, problem):
    finished = command(*arguments, "--output", tmp_path / "talk.vtt")
    [line] = finished.stderr.splitlines()
    assert (finished.returncode, list(tmp_path.iterdir())) == (2, [])
    assert problem in line
