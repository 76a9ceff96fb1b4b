"""Pictures, sounds, chats and processor configs, shared with tests/reference/media.py."""

import hashlib
import json

import numpy as np

from support.checkpoints import SPECIAL_TOKENS, TOKEN_IDS

_GEMMA3_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "audio_token": "<audio_soft_token>",
    "boa_token": "<start_of_audio>",
    "eoa_token": "<end_of_audio>",
}
TOKENS = {
    "gemma3": _GEMMA3_TOKENS,
    "gemma3n": _GEMMA3_TOKENS,
    "gemma4": {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    "qwen": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    },
}
# A family's tokens take the place of these in the tiny tokenizer, in order.
_SPARE_TOKENS = SPECIAL_TOKENS[4:]
IMAGE, AUDIO = TOKEN_IDS[_SPARE_TOKENS[0]], TOKEN_IDS[_SPARE_TOKENS[3]]

# What the templates of the real models write for a picture and for a sound.
_MARKERS = {
    "gemma3": ("boi_token", "''"),
    "gemma3n": ("image_token", "audio_token"),
    "gemma4": ("image_token", "audio_token"),
    "qwen": ("vision_start_token ~ image_token ~ vision_end_token", "''"),
}
_SQUARE = {"size": {"height": 16, "width": 24}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
PROCESSORS = {
    "gemma3": {
        "image_seq_length": 18,
        "image_processor": {"image_processor_type": "Gemma3ImageProcessor", **_SQUARE},
    },
    "gemma3n": {
        "image_seq_length": 18,
        "image_processor": {"image_processor_type": "SiglipImageProcessor", **_SQUARE},
        "feature_extractor": {"feature_extractor_type": "Gemma3nAudioFeatureExtractor"},
    },
    "gemma4": {
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "max_soft_tokens": 140,
        },
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    },
    "qwen": {
        "image_processor": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 256, "longest_edge": 20_000},
        }
    },
}

STRING_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
TOOL_TEMPLATE = """\
{% for tool in tools or [] %}
  {{ tool | tojson(indent=1) }}
{% endfor %}
{% for turn in messages %}
<|im_start|>{{ turn.role }} {{ turn.tool_call_id }}
  {% if turn.content is string %}{{ turn.content | trim }}{% else %}({{ turn.content }}){% endif %}
  {% for call in turn.tool_calls %}
{{ call.function.name }} {{ call.function.arguments | tojson }} {{ call.function.arguments }}
{{ call.function.arguments | tojson(ensure_ascii=true, sort_keys=true) }}
  {% endfor %}
{{ pad_token }}
{% endfor %}
"""
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "°C, if t < 5 & <"}}]
_CALL = {
    "name": "météo",
    "arguments": {"ville": "Zürich 東京 🙂", "below": "\\ufdd0 <", "days": [1, None]},
}
TOOL_HISTORY = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Quel temps à Zürich ?"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "a", "content": '{"température": "3 °C"}'},
    {"role": "assistant", "tool_calls": [{"id": "b", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "b", "content": ""},
]


def parts_template(family):
    """The same text as STRING_TEMPLATE, from a loop over each message's parts."""
    image, audio = _MARKERS[family]
    part = f"({image}) if part.type == 'image' else {audio} if part.type == 'audio' else part.text"
    loop = "{% for part in turn.content %}{{ " + part + " }}{% endfor %}"
    return STRING_TEMPLATE.replace("{{ turn.content }}", loop)


def furnish(folder, family, template):
    """Gives a folder with the tiny tokenizer a family's tokens, a template and processor config."""
    text = (folder / "tokenizer.json").read_text()
    for spare, token in zip(_SPARE_TOKENS, TOKENS[family].values(), strict=False):
        text = text.replace(json.dumps(spare), json.dumps(token))
    (folder / "tokenizer.json").write_text(text)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"extra_special_tokens": TOKENS[family], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(json.dumps(PROCESSORS[family]))
    (folder / "preprocessor_config.json").unlink(missing_ok=True)


def picture(width, height):
    # NumPy never changes this generator's stream, on which the kept references depend.
    return np.random.RandomState(width).randint(0, 256, (height, width, 3), np.uint8)


def frames(count, width, height):
    return picture(width, count * height).reshape(count, height, width, 3)


def sound(samples):
    """A rising tone in noise, at 16 kHz."""
    tone = np.sin(np.arange(samples) ** 2 * 5e-5)
    return (0.3 * tone + np.random.RandomState(samples).normal(0, 0.05, samples)).astype("f4")


def chat(family):
    """Two turns with a picture in each, and a sound in each if the family hears."""
    hears = "feature_extractor" in PROCESSORS[family]
    first = [{"type": "image", "image": picture(40, 25)}, {"type": "text", "text": "What is it?"}]
    second = [{"type": "text", "text": "And\n"}, {"type": "image", "image": picture(17, 50)}]
    if hears:
        first.insert(0, {"type": "audio", "audio": sound(3000)})
        second.append({"type": "audio", "audio": sound(801)})
    answer = [{"type": "text", "text": "Noise."}]
    turns = zip(["user", "assistant", "user"], [first, answer, second], strict=True)
    return [{"role": role, "content": content} for role, content in turns]


def digest(text):
    """A long text, by its start and its hash."""
    return f"{text[:120]} {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def sketch(array):
    """A tensor in a few numbers. Random projections move with any value, and with their order."""
    values, random = np.asarray(array, np.float64).ravel(), np.random.RandomState(0)
    sums = [values @ random.standard_normal(values.size) / values.size**0.5 for _ in range(4)]
    return {"shape": list(array.shape), "sums": [round(float(value), 7) for value in sums]}
