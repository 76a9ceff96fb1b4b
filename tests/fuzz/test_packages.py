"""A package with one fault, in each layout, answers or is refused in one line."""

import json
import shutil

import onnx
import pytest
import yaml

import greenroom
from support import architectures, damage, layouts
from support.pipelines import noise


@pytest.fixture
def manifest(tiny_vlm, tmp_path):
    return shutil.copytree(tiny_vlm, tmp_path / "package")


@pytest.fixture
def genai(tmp_path):
    folder = architectures.write(tmp_path, *architectures.ARCHITECTURES["hybrid"])
    roles = {"input_ids": "input_ids", "past_key_names": "past_key_values.%d.key"}
    decoder = {"filename": "decoder.onnx", "head_size": 16, "inputs": roles, "session_options": {}}
    model = {"decoder": decoder, "context_length": 64, "eos_token_id": [4], "image_token_id": 5}
    search = {"do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": 0.5}
    layouts.save_json(folder / "genai_config.json", {"model": model, "search": search})
    return folder


@pytest.fixture
def optimum(tmp_path):
    text = {"hidden_size": 4, "num_attention_heads": 4, "max_position_embeddings": 96}
    config = {"text_config": text, "image_token_index": layouts.IMAGE}
    layouts.save_json(tmp_path / "config.json", config)
    layouts.save_json(tmp_path / "generation_config.json", {"eos_token_id": [2], "top_p": 0.5})
    vision = layouts.encoder("pixel_values", "image_features", shape="[images, 2, 1]")
    layouts.save(tmp_path / "vision_encoder.onnx", vision)
    layouts.save(tmp_path / "embed_tokens.onnx", layouts.embedding())
    layouts.save(tmp_path / "decoder_model_merged.onnx", layouts.decoder(ids=None, head="size"))
    return tmp_path


def damaged(path, random):
    content = path.read_bytes()
    if random.integers(3) == 0 or path.suffix not in (".json", ".yaml", ".onnx"):
        return damage.data(content, random)
    if path.suffix == ".onnx":
        model = onnx.load_from_string(content)
        damage.graph(model.graph, random)
        return model.SerializeToString()
    parse, spell = (
        (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, yaml.dump)
    )
    return spell(damage.value(parse(content), random)).encode()


def outcome(folder, request):
    try:
        with greenroom.load(folder, in_process=True, device="cpu", threads=1, kv_pages=8) as pipe:
            pipe.generate(**request, max_tokens=2)
    except greenroom.GreenroomError as error:
        is_foreseen = "NaN" in str(error) or str(error).startswith("ONNX Runtime cannot run")
        assert type(error) in (greenroom.ModelError, greenroom.InputError) or is_foreseen
        assert "\n" not in str(error)
        return "refused"
    return "answered"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of weights that are no longer numbers
@pytest.mark.parametrize("layout", ["manifest", "genai", "optimum"])
def test_a_damaged_file(request, generators, layout):
    folder, outcomes = request.getfixturevalue(layout), set()
    question = {"input_ids": [1, 2, 3]}
    if layout == "manifest":
        question = {"prompt": "hi", "images": [noise(0)], "detail": "low"}
    files = sorted(folder.iterdir())
    files += 3 * [path for path in files if path.suffix == ".yaml" or "genai" in path.name]
    assert outcome(folder, question) == "answered"
    for random in generators(25):
        whole = (path := damage.pick(files, random)).read_bytes()
        path.write_bytes(damaged(path, random))
        print(path.name)
        outcomes.add(outcome(folder, question))
        path.write_bytes(whole)
    assert outcomes == {"answered", "refused"}
