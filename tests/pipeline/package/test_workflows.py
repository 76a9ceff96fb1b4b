"""`pipeline.workflow` manifests, around graphs whose tokens can be worked out with integers."""

import onnx
import pytest
import yaml

import greenroom
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.reader import read_package
from support import layouts

POLICIES = {
    "start": "decoder_state_initializer",
    "last": "last_token_logits",
    "sample": "seeded_categorical_sampler",
    "slot": "token_to_slot",
    "stop": "eos_termination",
    "nothing": "empty_features",
}
PAST, PRESENT = (
    {f"{prefix}.0.{half}": half for half in ("key", "value")}
    for prefix in ("past_key_values", "present")
)


def invoke(component, inputs, **outputs):
    return {"kind": "invoke", "component": component, "inputs": inputs, "outputs": outputs}


def decode(tokens, past, stage):
    """The embedding, the decoder, and the cut of its last logits."""
    caches = {port: f"{past}{half}" for port, half in PAST.items()}
    presents = {port: f"{stage}.{half}" for port, half in PRESENT.items()}
    embeds, logits = f"{stage}.embeds", f"{stage}.logits"
    return [
        invoke("embed", {"input_ids": tokens, "image_features": "seen"}, inputs_embeds=embeds),
        invoke("core", {"inputs_embeds": embeds, **caches}, logits=logits, **presents),
        invoke("last", {"logits": logits}, last_logits=f"{stage}.last"),
    ]


def workflow():
    seeing = [
        invoke("prepare", {"encoded": "picture"}, pixel_values="pixels"),
        invoke("eye", {"pixel_values": "pixels"}, image_features="some"),
    ]
    setup = [
        {
            "kind": "branch",
            "predicate": "has_picture",
            "cases": {
                "true": {"kind": "sequence", "steps": seeing},
                "false": invoke("nothing", {}, features="none"),
            },
            "outputs": {"seen": {"cases": {"true": "some", "false": "none"}}},
        },
        invoke("start", {"prompt_tokens": "prompt"}, key="no.key", value="no.value"),
        *decode("prompt", "no.", "setup"),
    ]
    body = [
        invoke("sample", {"logits": "last", "temperature": "heat", "top_k": "k"}, token="drawn"),
        invoke("slot", {"token": "drawn"}, slot="token"),
        invoke("stop", {"tokens": "drawn", "eos_ids": "ends"}, done="done"),
        {"kind": "emit", "value": "token"},
        *decode("token", "", "body"),
    ]
    cells = ("last", "key", "value")
    files = {name: f"policies/{name}.onnx" for name in POLICIES}
    files |= {name: f"{name}.onnx" for name in ("eye", "embed", "core")}
    preprocessor = {"kind": "adapter", "abi": "onnx-genai.image-preprocess"}
    carried = [{"cell": cell, "next": f"body.{cell}"} for cell in cells]
    return {
        "inputs": {
            "prompt": {"role": {"kind": "runtime", "role": "prompt_tokens"}},
            "picture": {"present_as": "has_picture"},
            **{
                n: {"default": v} for n, v in {"heat": 0.5, "k": 1, "ends": [9], "most": 77}.items()
            },
        },
        "components": {
            "prepare": {"implementation": preprocessor},
            **{n: {"implementation": {"kind": "onnx", "artifact": f}} for n, f in files.items()},
        },
        "state": {c: {"initializer": f"setup.{c}", "recurrence": {"max": "most"}} for c in cells},
        "steps": [{"kind": "loop", "setup": setup, "steps": body, "carried": carried}],
    }


def save_policy(path, name):
    layouts.save(path, "(float x) => (float y) { y = Identity(x) }")
    model = onnx.load(path)
    model.graph.name = name
    onnx.save(model, path)


@pytest.fixture
def package(tmp_path):
    layouts.save(tmp_path / "eye.onnx", layouts.encoder("pixel_values", "image_features"))
    layouts.save(tmp_path / "embed.onnx", layouts.embedding(image_features=layouts.IMAGE))
    layouts.save(tmp_path / "core.onnx", layouts.decoder(ids=None))
    for component, name in POLICIES.items():
        save_policy(tmp_path / "policies" / f"{component}.onnx", name)

    def write(flow, **others):
        content = {"pipeline": {"workflow": flow}, **others}
        (tmp_path / "inference_metadata.yaml").write_text(yaml.safe_dump(content))
        return tmp_path

    return write


def test_it_answers_with_a_picture_and_without_and_stops_at_its_end_token(package, caplog):
    with greenroom.load(package(workflow()), in_process=True) as pipe:
        tensors = {"eye.pixel_values": [[3.0]]}
        seen = pipe.generate(input_ids=[1, layouts.IMAGE], tensors=tensors, max_tokens=5)
        assert seen.tokens == layouts.digits([1, 6], 5)
        assert pipe.generate(input_ids=[4, 5], max_tokens=5).tokens == [9]
    assert "unknown key" not in caplog.text


def test_features_that_fill_no_placeholder_stay_for_every_token(package):
    folder = package(workflow())
    layouts.save(
        folder / "embed.onnx",
        """(int64[b, new] input_ids, float[n, 1] image_features) => (float[b, new, 1] inputs_embeds)
        <int64[1] twos = {2}> {
            numbers = Cast<to = 1>(input_ids)
            rows = Unsqueeze(numbers, twos)
            shift = ReduceSum(image_features)
            inputs_embeds = Add(rows, shift)
        }""",
    )
    with greenroom.load(folder, in_process=True) as pipe:
        result = pipe.generate(input_ids=[1], tensors={"eye.pixel_values": [[1.0]]}, max_tokens=3)
    assert result.tokens == [3, 8, 8]


def test_its_context_and_its_sampling(package):
    flow = workflow()
    flow["inputs"]["k"]["default"] = 0
    spec = read_package(package(flow))
    assert (spec.context, spec.generation) == (77, {"temperature": 0.5})
    defaults = {"do_sample": True, "top_p": 0.9, "top_k": 5}
    spec = read_package(package(flow, generation={"defaults": defaults}))
    assert spec.generation == {"temperature": 1, "top_p": 0.9, "top_k": 5}


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda flow, loop: flow["steps"].append(loop), "not 2 loops"),
        (lambda flow, loop: flow.update(steps=loop["setup"]), "not 0 loops"),
        (lambda _, loop: loop["steps"].append({"kind": "loop", "steps": []}), "loop within a loop"),
        (lambda _, loop: loop["setup"][0].update(predicate="done"), "branch on 'done'"),
        (lambda _, loop: loop["steps"][3].update(value="last"), "emit its tokens"),
        (lambda _, loop: loop["steps"].pop(0), "0 known samplers"),
        (lambda _, loop: loop["steps"][4]["inputs"].update(input_ids="done"), "prompt and done"),
        (lambda flow, _: flow["components"].pop("eye"), "'eye', which is not in `components`"),
        (
            lambda flow, _: flow["components"]["prepare"]["implementation"].update(abi="grammar"),
            "prepare is 'grammar'",
        ),
    ],
)
def test_other_forms_are_refused(package, edit, problem):
    flow = workflow()
    edit(flow, flow["steps"][0])
    with pytest.raises(ModelError, match=problem):
        read_package(package(flow))


@pytest.mark.parametrize("component", POLICIES)
def test_an_unknown_policy_is_refused_by_name(package, component):
    folder = package(workflow())
    save_policy(folder / "policies" / f"{component}.onnx", "beam_search")
    with pytest.raises(ModelError, match=rf"the policy {component} \('beam_search'\)"):
        read_package(folder)
