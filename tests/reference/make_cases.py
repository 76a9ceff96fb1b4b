"""Writes the expected values beside this file, from transformers. It uses none of greenroom.

Run it with `make references`; name a file's stem to rewrite only that one.
"""

import itertools
import json
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import WhisperForConditionalGeneration as WhisperModel
from video import video_inputs

HERE = Path(__file__).resolve().parent
PICTURES = HERE.parents[1] / "docs" / "pictures"
sys.path.insert(0, str(HERE.parent))

from support import conversions  # noqa: E402

SOURCE = f"transformers {transformers.__version__}, float32, greedy"

# Long enough to be prefilled in two chunks.
LEDGER = " ".join(f"Shelf {shelf} holds {shelf * 7 % 23 + 2} jars." for shelf in range(1, 29))
TEXT_CASES = [
    ("bees", "How do bees make honey?", 24),
    ("unicode", "Spell “smörgåsbord” and say what 🍰 is.", 16),
    ("ledger", f"{LEDGER} How many jars are on shelf 3?", 16),
]
PICTURE_CASES = [
    ("coffee-high", "What is on the saucer?", ["coffee.png"], "high", 12),
    ("cat-low", "What colour are this animal's eyes?", ["cat.png"], "low", 16),
    ("two-low", "What does the first picture show?", ["invoice.png", "cat.png"], "low", 16),
    ("text-only", "Name a planet with rings.", [], "high", 16),
]
CLIPS = ["english.wav", "spanish.wav"]  # from make_clips.py
GERMAN, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 50261, 50265, 50358, 50359, 50363
WHISPER_BRIEFS = [
    ("english.wav", "transcribe", None),
    ("english.wav", "transcribe", "Good Morning, and Welcome to The Programme! Today We Will"),
    ("spanish.wav", "transcribe", None),
    ("spanish.wav", "translate", None),
]
# Changes to generation_config.json, forced_decoder_ids in config.json, and the caller's language.
WHISPER_CONFIGS = [
    ({"language": "french"}, None, None),
    ({"language": "<|de|>", "task": "translate"}, None, "es"),
    ({"task": "translate", "forced_decoder_ids": [[1, GERMAN], [2, TRANSCRIBE]]}, None, None),
    ({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, [[1, GERMAN]], None),
    ({"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE], [3, NO_TIMESTAMPS]]}, None, None),
    ({"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE]]}, None, "es"),
    ({"forced_decoder_ids": [[1, TRANSCRIBE], [2, NO_TIMESTAMPS]]}, None, None),
    ({"forced_decoder_ids": None}, [[1, GERMAN], [2, TRANSCRIBE], [3, NO_TIMESTAMPS]], None),
    ({"forced_decoder_ids": None}, None, None),
    ({"return_timestamps": True, "repetition_penalty": 30.0, "do_sample": True}, None, None),
]
KEPT_FRAMES = [0, 1, 40, 111, 250, 500, 1500, 2998, 2999]


def answer(model, inputs, max_tokens):
    """`margin` is the narrowest lead that a chosen token had: how much rounding it can bear."""
    result = model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    input_ids, best = inputs["input_ids"][0].tolist(), torch.cat(result.logits).topk(2).values
    return {
        "max_tokens": max_tokens,
        "input_ids": input_ids,
        "tokens": result.sequences[0, len(input_ids) :].tolist(),
        "margin": round((best[:, 0] - best[:, 1]).min().item(), 4),
    }


def smollm2(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = []
    for label, prompt, max_tokens in TEXT_CASES:
        turn = {"role": "user", "content": prompt}
        inputs = tokenizer.apply_chat_template(
            [turn], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        case = {"name": label, "prompt": prompt, **answer(model, inputs, max_tokens)}
        cases.append(case | {"text": tokenizer.decode(case["tokens"], skip_special_tokens=True)})
    return {"model": name, "source": SOURCE}, cases


def smolvlm2(name="HuggingFaceTB/SmolVLM2-256M-Video-Instruct"):
    """Videos are resized by torchvision, as transformers has no other way for them."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    picture = {"images": [Image.open(PICTURES / "cat.png")], "do_image_splitting": False}
    video = video_inputs(processor, [PICTURES / "clip.mp4"], None)
    cases = []
    for kind, prompt, given, media in [
        ("image", "Describe the animal.", {"images": ["cat.png"], "detail": "low"}, picture),
        ("video", "Describe this video.", {"videos": ["clip.mp4"]}, video),
    ]:
        turn = {"role": "user", "content": [{"type": kind}, {"type": "text", "text": prompt}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        case = {"name": kind, "prompt": prompt, **given}
        case |= answer(model, processor(text=text, **media, return_tensors="pt"), 24)
        cases.append(case | {"text": processor.decode(case["tokens"], skip_special_tokens=True)})
    return {"model": name, "source": SOURCE}, cases


def smolvlm(name="HuggingFaceTB/SmolVLM-256M-Instruct"):
    """Without torchvision, which is not installed, the processor resizes with Pillow."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    cases = []
    for label, prompt, files, detail, max_tokens in PICTURE_CASES:
        parts = [*({"type": "image"} for _ in files), {"type": "text", "text": prompt}]
        turn = {"role": "user", "content": parts}
        inputs = processor(
            text=processor.apply_chat_template([turn], add_generation_prompt=True),
            images=[Image.open(PICTURES / file) for file in files] or None,
            do_image_splitting=detail == "high",
            return_tensors="pt",
        )
        case = {"name": label, "prompt": prompt, "images": files, "detail": detail}
        case |= answer(model, inputs, max_tokens)
        cases.append(case | {"text": processor.decode(case["tokens"], skip_special_tokens=True)})
    return {"model": name, "source": f"{SOURCE}, Pillow image processing"}, cases


def tiny():
    cases = []
    for name, write_checkpoint in conversions.CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = json.loads((write_checkpoint(Path(folder)) / "config.json").read_text())
            model_class = getattr(transformers, config["architectures"][0])
            model = model_class.from_pretrained(folder, dtype=torch.float32)
            model.generation_config.eos_token_id = None
            input_ids, pixels = conversions.prompt_for(config)
            inputs = {"input_ids": torch.tensor([input_ids])}
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if pixels is not None:
                inputs["pixel_values"] = torch.from_numpy(pixels)[None]
            logits = model(**inputs).logits[0, -1, conversions.KEPT_LOGITS].tolist()
            tokens = answer(model, inputs, conversions.ANSWER_TOKENS)["tokens"]
        cases.append({"name": name, "tokens": tokens, "logits": [round(x, 6) for x in logits]})
    cases += [tiny_speech(*entry) for entry in conversions.SPEECH_CHECKPOINTS.items()]
    return {"source": SOURCE}, cases


def tiny_speech(name, write_checkpoint):
    """A bare greedy loop, since Whisper's own `generate` needs the real vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((write_checkpoint(Path(folder)) / "config.json").read_text())
        model = WhisperModel.from_pretrained(folder, dtype=torch.float32)
    prompt, features = conversions.speech_prompt_for(config)
    tokens, logprobs = [], []
    for _ in range(conversions.ANSWER_TOKENS):
        ids = torch.tensor([prompt + tokens])
        logits = model(torch.from_numpy(features), decoder_input_ids=ids).logits[0, -1]
        tokens.append(logits.argmax().item())
        logprobs.append(round(logits.log_softmax(0).max().item(), 6))
    return {"name": name, "tokens": tokens, "logprobs": logprobs}


def whisper(names=("openai/whisper-tiny", "openai/whisper-base")):
    cases = []
    for name in names:
        processor = transformers.AutoProcessor.from_pretrained(name)
        model = WhisperModel.from_pretrained(name, dtype=torch.float32)
        for clip, timestamps in itertools.product(CLIPS, (False, True)):
            samples, rate = read_clip(HERE / clip)
            features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
            sequence = (
                model.generate(
                    features,
                    return_timestamps=timestamps,
                    force_unique_generate_call=True,
                    return_dict_in_generate=True,
                )
                .sequences[0]
                .tolist()
            )
            prompt = 3 if timestamps else 4
            case = {"model": name, "audio": clip, "timestamps": timestamps}
            case |= {"input_ids": sequence[:prompt], "tokens": sequence[prompt:]}
            case["language"] = processor.decode(sequence[1]).strip("<|>")
            cases.append(case | {"text": processor.decode(sequence, skip_special_tokens=True)})
    return {"source": f"{SOURCE}, language detected"}, cases


def whisper_configs(name="openai/whisper-tiny"):
    """The Spanish clip, with keys of the generation config changed."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = WhisperModel.from_pretrained(name, dtype=torch.float32)
    samples, rate = read_clip(HERE / "spanish.wav")
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
    published, cases = model.generation_config.to_dict(), []
    for changes, forced_in_config, language in WHISPER_CONFIGS:
        model.generation_config = transformers.GenerationConfig(**published | changes)
        model.config.forced_decoder_ids = forced_in_config
        options = {"force_unique_generate_call": True, "return_dict_in_generate": True}
        [sequence] = model.generate(features, language=language, **options).sequences.tolist()
        case = {"changes": changes, "forced_in_config": forced_in_config, "language": language}
        cases.append(case | {"sequence": sequence})
    return {"source": SOURCE}, cases


def whisper_scores(name="openai/whisper-tiny"):
    """The figures that Whisper reports of a window."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = WhisperModel.from_pretrained(name, dtype=torch.float32)
    cases = []
    for clip in CLIPS:
        samples, rate = read_clip(HERE / clip)
        features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
        output = model.generate(
            features,
            return_timestamps=True,
            force_unique_generate_call=True,
            return_dict_in_generate=True,
            output_scores=True,
        )
        [sequence] = output.sequences
        tokens, [logits] = sequence[3:], model(features, decoder_input_ids=sequence[None]).logits
        scores = [step[0] for step in output.scores]
        no_speech = model.generation_config.no_timestamps_token_id - 1
        case = {"audio": clip, "tokens": tokens.tolist()}
        case["avg_logprob"] = float(model._retrieve_avg_logprobs(scores, tokens, 0))
        cases.append(case | {"no_speech_prob": float(logits[0].softmax(-1)[no_speech])})
    return {"source": SOURCE}, cases


def whisper_words(name="openai/whisper-base"):
    """Tasks and prompts, with the time at which each token ends and the pipeline's words."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = WhisperModel.from_pretrained(name, dtype=torch.float32)
    cases = []
    for clip, task, prompt in WHISPER_BRIEFS:
        samples, rate = read_clip(HERE / clip)
        inputs = processor(
            samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True
        )
        prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None
        options = {"task": task, "prompt_ids": prompt_ids, "force_unique_generate_call": True}
        options |= {**inputs, "return_dict_in_generate": True}
        [untimed] = model.generate(**options, return_timestamps=False).sequences.tolist()
        timed = model.generate(**options, return_timestamps=True, return_token_timestamps=True)
        start = untimed.index(NO_TIMESTAMPS)
        tokens, ends = timed["sequences"][:, start:], timed["token_timestamps"][:, start:]
        _, words = processor.tokenizer._decode_asr(
            [{"tokens": tokens, "token_timestamps": ends}],
            return_timestamps="word",
            return_language=False,
            time_precision=0.02,
        )
        case = {"audio": clip, "task": task, "prompt": prompt, "untimed": untimed[start + 1 :]}
        case |= {"timed": tokens[0].tolist()}
        cases.append(case | {"words": [[w["text"], *w["timestamp"]] for w in words["chunks"]]})
    return {"source": f"{SOURCE}, language detected", "model": name}, cases


def log_mel():
    samples, rate = read_clip(HERE / "english.wav")
    cases = []
    for mels in (80, 128):
        extractor = transformers.WhisperFeatureExtractor(feature_size=mels)
        for label, audio in {
            "once": samples,
            "a full window": np.resize(samples, 30 * rate),
        }.items():
            [features] = extractor(audio, sampling_rate=rate).input_features
            kept = features[:: mels // 8, KEPT_FRAMES].astype(float).round(5).tolist()
            cases.append({"name": label, "mels": mels, "samples": len(audio), "features": kept})
    return {"source": f"transformers {transformers.__version__}", "frames": KEPT_FRAMES}, cases


def read_clip(path):
    with wave.open(str(path)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return pcm / np.float32(32768), file.getframerate()


def write(path, header, cases):
    """One case a line, so that a diff shows which changed."""
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    path.write_text(f'{json.dumps(header)[:-1]}, "cases": [\n{lines}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    makers = {
        "tiny": tiny,
        "smollm2": smollm2,
        "smolvlm": smolvlm,
        "smolvlm2": smolvlm2,
        "whisper": whisper,
        "whisper_configs": whisper_configs,
        "whisper_scores": whisper_scores,
        "whisper_words": whisper_words,
        "log_mel": log_mel,
    }
    with torch.inference_mode():
        for stem in sys.argv[1:] or makers:
            write(HERE / f"{stem}.json", *makers[stem]())
