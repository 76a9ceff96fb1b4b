import hashlib
import os
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from greenroom.pipeline import convert
from greenroom.pipeline.store import hub
from support.checkpoints import write_llama


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def checkpoint(tmp_path):
    return write_llama(tmp_path / "checkpoint")


@pytest.fixture
def conversions(monkeypatch):
    """The checkpoints that have been converted."""
    seen, original = [], convert.convert

    def counted(source, *arguments, **options):
        seen.append(source)
        original(source, *arguments, **options)

    monkeypatch.setattr(convert, "convert", counted)
    return seen


@pytest.fixture
def fake_hub(tmp_path, checkpoint, monkeypatch):
    """It serves the files of `checkpoint`, into a cache with every link that the real one makes."""
    state = SimpleNamespace(commits={None: "aaa", "v2": "bbb"}, error=None, fetched=set())
    cache = tmp_path / "cache"
    repository = cache / "models--owner--toy"

    def list_repo_files(name, revision):
        if state.error:
            raise state.error
        return [str(f.relative_to(checkpoint)) for f in checkpoint.rglob("*") if f.is_file()]

    def blob_of(file):
        return repository / "blobs" / hashlib.sha256((checkpoint / file).read_bytes()).hexdigest()

    def link(file, snapshot):
        content, blob, path = (checkpoint / file).read_bytes(), blob_of(file), snapshot / file
        if not blob.exists():
            blob.parent.mkdir(exist_ok=True)
            blob.write_bytes(content)
            assert file.endswith((".json", ".jinja", ".yaml")) or publish_blob_to_shared_store(
                blob_path=str(blob), xet_hash=blob.name, cache_dir=cache, expected_size=len(content)
            )
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(blob, path.parent))

    def snapshot_download(name, revision, allow_patterns, local_dir=None, dry_run=False):
        files = filter_repo_objects(list_repo_files(name, revision), allow_patterns=allow_patterns)
        if dry_run:
            return [SimpleNamespace(will_download=not blob_of(file).exists()) for file in files]
        snapshot = local_dir or repository / "snapshots" / state.commits.get(revision, revision)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in files:
            if local_dir or not blob_of(file).exists():
                state.fetched.add(file)
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            if local_dir:
                shutil.copy(checkpoint / file, snapshot / file)
            else:
                link(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "list_repo_files", list_repo_files)
    return state
