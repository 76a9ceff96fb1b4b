"""Packages with each family's ports. Their encoders only pass on some of what they are given."""

import json
import shutil

import numpy as np
import onnx
import yaml

from support import media
from support.checkpoints import VISION

TILE = VISION["image_size"]
MOST_PATCHES_ACROSS = 62  # in Gemma 4's table of positions

_SQUARE = """(float[b, 3, 16, 24] pixel_values) => (float[n, 64] features)
    <int64[2] rows = {-1, 64}> { features = Reshape(pixel_values, rows) }"""
_VISION = {
    "gemma3": _SQUARE,
    "gemma3n": _SQUARE,
    "gemma4": """(float[b, p, 48] pixel_values, int64[b, p, 2] pixel_position_ids)
        => (float[n, 64] features, float[b, p, 2, 1] placed)
        <int64 zero = {0}, int64[1] flat = {-1}, int64[2] cells = {-1, 432},
         int64[1] start = {0}, int64[1] width = {64}> {
            x = Gather<axis = 2>(pixel_position_ids, zero)
            xs = Reshape(x, flat)
            is_real = GreaterOrEqual(xs, zero)
            real = Compress<axis = 1>(pixel_values, is_real)
            rows = Reshape(real, cells)
            features = Slice(rows, start, width, flat)
            places = Clip(pixel_position_ids, zero)
            placed = Gather(position_table, places)
        }""",
    "qwen": """(float[p, 96] pixel_values, int64[b, 3] image_grid_thw) => (float[n, 64] features)
        <int64[2] cells = {-1, 384}, int64[1] start = {0}, int64[1] width = {64},
         int64[1] last = {-1}> {
            rows = Reshape(pixel_values, cells)
            features = Slice(rows, start, width, last)
        }""",
}
_AUDIO = """(float[b, t, 128] input_features, bool[b, t] input_features_mask)
    => (float[n, 64] features, bool[b, t] features_mask)
    <int64[1] flat = {-1}, int64[2] bins = {-1, 128}, int64[2] starts = {0, 0},
     int64[2] ends = {9999, 64}, int64[2] axes = {0, 1}, int64[2] steps = {4, 1}> {
        frames = Reshape(input_features, bins)
        is_real = Reshape(input_features_mask, flat)
        real = Compress<axis = 0>(frames, is_real)
        features = Slice(real, starts, ends, axes, steps)
        features_mask = Identity(input_features_mask)
    }"""
# Lays the sounds' rows over what the tiny package's own embedding gives.
_HEARING = f"""(int64[b, s] input_ids, float[m, 64] audio_features, float[b, s, 64] seen)
    => (float[b, s, 64] heard)
    <int64 sound = {{{media.AUDIO}}}, int64 across = {{1}}, int64[1] depth = {{2}},
     int64[4] one_row = {{1, 0, 0, 0}}> {{
        is_sound = Equal(input_ids, sound)
        ones = Cast<to = 7>(is_sound)
        sound_rows = CumSum(ones, across)
        sound_table = Pad(audio_features, one_row)
        sounds = Gather(sound_table, sound_rows)
        where_sound = Unsqueeze(is_sound, depth)
        heard = Where(where_sound, sounds, seen)
    }}"""


def write_package(tiny_vlm, folder, family, template=None):
    """The decoder and the embedding are `tiny_vlm`'s. Returns `folder`."""
    shutil.copytree(tiny_vlm, folder)
    media.furnish(folder, family, template or media.parts_template(family))
    vision = _model(_VISION[family])
    if family == "gemma4":
        table = np.zeros((MOST_PATCHES_ACROSS, 1), np.float32)
        vision.graph.initializer.append(onnx.numpy_helper.from_array(table, "position_table"))
    onnx.save(vision, folder / "vision_encoder.onnx")
    manifest = yaml.safe_load((folder / "inference_metadata.yaml").read_text())
    pipeline = manifest["pipeline"]
    pipeline["dataflow"][0]["from"] = "vision_encoder.features"
    if "feature_extractor" in media.PROCESSORS[family]:
        _add_hearing(folder, pipeline)
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(manifest))
    return folder


def with_video(package, processor, **settings):
    """Names the whole `processor`, and gives it a config for videos. Returns `package`."""
    config = json.loads((package / "processor_config.json").read_text())
    pictures = config.get("image_processor") or {"max_image_size": {"longest_edge": TILE}}
    config |= {"processor_class": processor, "video_processor": pictures | settings}
    (package / "processor_config.json").write_text(json.dumps(config))
    return package


def _add_hearing(folder, pipeline):
    onnx.save(_model(_AUDIO), folder / "audio_encoder.onnx")
    pipeline["models"]["audio_encoder"] = {
        "filename": "audio_encoder.onnx",
        "type": "audio_encoder",
    }
    pipeline["phases"]["audio_encoder"] = {"run_on": "prompt_only", "when_present": "audio"}
    pipeline["dataflow"] += [{"from": "audio_encoder.features", "to": "embedding.audio_features"}]

    embedding = onnx.load(folder / "embedding.onnx", load_external_data=False)
    graph, hearing = embedding.graph, _model(_HEARING).graph
    graph.node[-1].output[0], hearing.node[-1].output[0] = "seen", "inputs_embeds"
    graph.node.extend(hearing.node)
    graph.initializer.extend(hearing.initializer)
    graph.input.append(hearing.input[1])
    onnx.save(embedding, folder / "embedding.onnx")


def _model(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> toy {graph}')
