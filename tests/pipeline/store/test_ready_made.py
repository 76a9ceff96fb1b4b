"""Repositories that need no converting, run from Hugging Face's cache."""

import shutil

import onnx
import pytest
from onnx.external_data_helper import set_external_data

import greenroom
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import file_within
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.store import locate
from support import layouts, plain_ort

PROMPT = [1, 2, 3]


@pytest.fixture
def repository(checkpoint):
    shutil.rmtree(checkpoint)
    return checkpoint


def answer(model, **options):
    with greenroom.load(model, in_process=True, device="cpu", precision="f32", **options) as pipe:
        return pipe.generate(input_ids=PROMPT, max_tokens=4, ignore_eos=True).tokens


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_weights_among_the_shared_blobs(fake_hub, repository, tiny_vlm, backend):
    shutil.copytree(tiny_vlm, repository)
    expected = plain_ort.greedy(tiny_vlm, PROMPT, 4)
    assert answer("owner/toy", backend=backend) == expected
    assert answer(locate("owner/toy"), backend=backend) == expected


def test_an_export_whose_weight_files_lie_in_many_folders(fake_hub, repository, tiny_llama):
    (repository / "onnx").mkdir(parents=True)
    model = onnx.load(tiny_llama / "model.onnx")
    for number, tensor in enumerate(model.graph.initializer):
        if len(tensor.raw_data) >= 1024:
            set_external_data(tensor, f"model.onnx_data_{number}")
    onnx.save(model, repository / "onnx/model.onnx")
    layouts.save_json(repository / "config.json", {})
    assert answer("owner/toy", backend="ort") == plain_ort.greedy(tiny_llama, PROMPT, 4)


def test_only_the_caches_own_links_lead_out_of_a_snapshot(fake_hub, repository, tiny_llama):
    shutil.copytree(tiny_llama, repository)
    snapshot = locate("owner/toy")
    blob, cache = (snapshot / "weights.data").resolve(), snapshot.parents[2]
    assert file_within(snapshot, "weights.data").samefile(blob)
    (cache / "token").touch()
    (snapshot / "link").symlink_to(cache / "token")
    for name in ("link", str(blob), f"../../../{blob.relative_to(cache)}"):
        with pytest.raises(ModelError, match="outside itself"):
            file_within(snapshot, name)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_variant_chooses_among_packages_in_folders(fake_hub, repository, tiny_llama, is_local):
    model = repository if is_local else "owner/toy"
    shutil.copytree(tiny_llama, repository / "cpu/int4")
    assert read_package(locate(model)).folder.name == "int4"

    shutil.copytree(tiny_llama, repository / "gpu/int4")
    layouts.save(repository / "gpu/digits/model.onnx", layouts.decoder())
    layouts.save_json(repository / "gpu/digits/config.json", {})
    layouts.save_json(repository / "config.json", {"model_type": "phi3"})
    assert answer(model, variant="cpu/int4") == plain_ort.greedy(tiny_llama, PROMPT, 4)
    assert all(file.startswith("cpu/int4/") for file in fake_hub.fetched)
    assert answer(model, variant="digits") == layouts.digits(PROMPT, 4)

    listed = "cpu/int4, gpu/digits, gpu/int4"
    with pytest.raises(ModelError, match=f"`--variant` chooses one of: {listed}"):
        locate(model, refresh=True)
    for variant in ("int4", "npu", "../checkpoint/cpu/int4"):
        with pytest.raises(InputError, match=f"there are: {listed}"):
            locate(model, variant=variant)
