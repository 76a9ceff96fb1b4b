"""What greenroom wrote is checked when it changes, and a pull mends it."""

import hashlib
import shutil

import pytest

import greenroom
from greenroom.cli.pull import pull
from greenroom.pipeline.convert import convert
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package import fingerprint
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store import hub
from greenroom.pipeline.store.store import locate
from support.checkpoints import amended, write_llama
from support.damage import flip_a_bit

MANIFEST, CHECKSUMS = "inference_metadata.yaml", "greenroom_checksums.yaml"


@pytest.fixture(autouse=True)
def remember_every_hash(monkeypatch):
    monkeypatch.setattr(fingerprint, "_REMEMBER_FROM_BYTES", 0)


@pytest.fixture(params=["store", "output"])
def pulled(request, checkpoint, tmp_path):
    """A package, and the pull that wrote it."""
    output = tmp_path / "mine" if request.param == "output" else None
    pull(str(checkpoint), output=output)
    return output or locate(checkpoint), lambda: pull(str(checkpoint), output=output)


def contents(package):
    return {path.name: path.read_bytes() for path in package.iterdir() if path.name != CHECKSUMS}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_flipped_bit_in_any_file_is_refused_and_mended(pulled, generators):
    package, pull_again = pulled
    clean = contents(package)
    for random in generators(1):
        for name in clean:
            flip_a_bit(package / name, random)
            with pytest.raises(ModelError, match=f"damaged: {name} has changed.*greenroom pull"):
                greenroom.load(package, in_process=True)
            pull_again()
            assert contents(package) == clean


@pytest.mark.parametrize("name", ["tokenizer_config.json", CHECKSUMS])
def test_a_lost_file_or_lost_checksums(pulled, name):
    package, pull_again = pulled
    clean = contents(package)
    (package / name).unlink()
    if name == CHECKSUMS:
        (package / name).touch()
    with pytest.raises(ModelError, match="is damaged"):
        read_package(package)
    pull_again()
    assert (read_package(package).context, contents(package)) == (512, clean)


def test_an_edited_manifest_counts_and_outlives_a_mending(pulled, tmp_path, generators):
    package, pull_again = pulled
    replace_in(package / MANIFEST, "max_sequence_length: 512", "max_sequence_length: 256")
    assert read_package(package).context == 256
    flip_a_bit(package / "weights.data", next(generators(1)))
    pull_again()
    copy = shutil.copytree(package, tmp_path / "copy", copy_function=shutil.copyfile)
    assert read_package(package).context == read_package(copy).context == 256


def test_a_file_whose_line_is_deleted_is_the_users(pulled):
    package, _ = pulled
    path = package / "tokenizer_config.json"
    line = f"  {path.name}: {hashlib.sha256(path.read_bytes()).hexdigest()}\n"
    replace_in(path, "assistant", "robot")
    replace_in(package / CHECKSUMS, line, "")
    assert read_package(package).context == 512


def test_a_damaged_copy_of_another_model_is_left_alone(checkpoint, tmp_path, generators):
    pull(str(checkpoint), output=tmp_path / "mine")
    flip_a_bit(tmp_path / "mine/tokenizer.json", next(generators(1)))
    with pytest.raises(InputError, match="already exists"):
        pull(str(write_llama(checkpoint, seed=1)), output=tmp_path / "mine")


def test_an_unchanged_package_is_not_read_again(checkpoint, monkeypatch):
    expected = fingerprint.weights_fingerprint(read_package(locate(checkpoint)))
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("it hashed a file"))
    assert fingerprint.weights_fingerprint(read_package(locate(checkpoint))) == expected


def test_damaged_hashes_and_refs_are_made_again(fake_hub, home, generators):
    expected = fingerprint.weights_fingerprint(read_package(locate("owner/toy")))
    for random in generators(8):
        for path in [*home.glob("hashes/*"), *home.glob("packages/*/refs/*")]:
            flip_a_bit(path, random)
        assert fingerprint.weights_fingerprint(read_package(locate("owner/toy"))) == expected


def test_a_pull_finds_damage_that_changed_no_time(checkpoint, monkeypatch, generators):
    monkeypatch.setattr(fingerprint, "file_identity", fingerprint.short_hash)
    clean = contents(package := locate(checkpoint))
    flip_a_bit(package / "weights.data", next(generators(1)))
    read_package(package)
    assert contents(locate(checkpoint, refresh=True)) == clean


@pytest.mark.parametrize("is_local", [True, False])
def test_a_package_without_checksums_that_dropped_a_head(
    fake_hub, checkpoint, tmp_path, tiny_llama, is_local
):
    amended(write_llama, config={"tie_word_embeddings": True})(checkpoint)
    model = checkpoint if is_local else "owner/toy"
    hub.fetch("owner/toy", None, ["model.safetensors"], progress=False)  # as such a pull left it
    shutil.rmtree(package := locate(model))
    convert(write_llama(tmp_path / "tied", tie_word_embeddings=True), package, "toy")
    fake_hub.error = AssertionError("it went to the Hub")
    assert contents(locate(model))["weights.data"] == contents(tiny_llama)["weights.data"]


@pytest.mark.parametrize("is_cached", [True, False])
def test_any_other_without_checksums_stays_until_a_pull(fake_hub, tmp_path, conversions, is_cached):
    package = locate("owner/toy")
    for name in (CHECKSUMS, "config.json"):  # such a package has neither
        (package / name).unlink()
    if not is_cached:
        shutil.rmtree(tmp_path / "cache")
    assert (read_package(locate("owner/toy")).context, len(conversions)) == (512, 1)
    assert (locate("owner/toy", refresh=True) / CHECKSUMS).exists()


@pytest.mark.parametrize(("context", "max_tokens"), [(512, 3), (256, None)])
def test_a_pull_renews_a_manifest_without_checksums_unless_edited(checkpoint, context, max_tokens):
    (checkpoint / "generation_config.json").write_text('{"max_new_tokens": 3}')
    (package := locate(checkpoint)).joinpath(CHECKSUMS).unlink()
    replace_in(package / MANIFEST, ", max_new_tokens: 3", "")  # such a manifest never has it
    replace_in(package / MANIFEST, "max_sequence_length: 512", f"max_sequence_length: {context}")
    spec = read_package(locate(checkpoint, refresh=True))
    assert (spec.context, spec.generation.get("max_tokens")) == (context, max_tokens)
