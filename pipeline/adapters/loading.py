"""Giving a model its adapters, once each is known to fit it."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from greenroom.pipeline.adapters.changes import blaming, changes_to
from greenroom.pipeline.adapters.config import AdapterConfig
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import is_file, is_folder
from greenroom.pipeline.package.adapter import UNNAMED, Adapter
from greenroom.pipeline.package.fingerprint import adapter_digest, content_hash
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.text.templates import ChatTemplates
from greenroom.pipeline.prompt.text.vocabulary import compile_tokenizer, named_tokens, read_config
from greenroom.pipeline.store.store import is_adapter

logger = logging.getLogger(__name__)

_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")
_BITSANDBYTES_TWIN = re.compile(r"(?P<name>unsloth/[^/]+?)(-unsloth)?-bnb-4bit")


def with_adapters(spec: PipelineSpec, folders: Mapping[str, Path]) -> PipelineSpec:
    """In order of their names, which every replica then numbers alike."""
    if spec.held_inputs:
        raise ModelError("a model that attends to its encoder, as Whisper does, takes no adapters")
    adapters = [Adapter(n, f.absolute(), adapter_digest(f)) for n, f in sorted(folders.items())]
    changes_to(Graph(spec.decoder.path), adapters)
    for adapter in adapters:
        with blaming(adapter):
            _check_tokenizer(adapter.folder, spec)
            ChatTemplates(adapter.folder)  # a broken one would later be taken for the base's
    return replace(spec, adapters=tuple(adapters))


def base_of(folder: Path, locate: Callable[[str, str | None], Path]) -> Path:
    """The package of the model that an adapter's config names, at the revision that it names."""
    with blaming(Adapter(UNNAMED, folder, "")):
        config, advice = AdapterConfig.read(folder), "give its base, and `--adapter NAME=PATH`"
        if not config.base_model_name_or_path:
            raise ModelError(f"its config has no base_model_name_or_path; {advice}")
        try:
            base = locate(*_published(config.base_model_name_or_path, config.revision))
        except ModelError as error:
            raise ModelError(f"its base_model_name_or_path fails: {error}; {advice}") from None
        if is_adapter(base):
            raise ModelError(f"its base, {config.base_model_name_or_path}, is an adapter too")
    return base


def _published(base: str, revision: str | None) -> tuple[str, str | None]:
    """Trainers note what they loaded, which may be of no use anywhere else."""
    if (cached := _SNAPSHOT.fullmatch(base)) and not is_folder(Path(base)):
        base, revision = cached["name"].replace("--", "/"), cached["commit"]
    if twin := _BITSANDBYTES_TWIN.fullmatch(base):
        logger.warning("the adapter's base, %s, does not convert; using %s", base, twin["name"])
        return twin["name"], None
    return base, None if revision == "unsloth" else revision  # it once signed its work there


def _check_tokenizer(folder: Path, spec: PipelineSpec) -> None:
    """All adapters share the base's. Trainers often add a token to pad with, which is harmless."""
    path = folder / "tokenizer.json"
    if not (spec.tokenizer and is_file(path)) or content_hash(path) == content_hash(spec.tokenizer):
        return
    ours, theirs = map(compile_tokenizer, (spec.tokenizer, path))
    padding = named_tokens(read_config(folder)).get("pad_token")
    for number in range(spec.vocab_size):
        if (token := theirs.id_to_token(number)) not in (ours.id_to_token(number), padding, None):
            raise ModelError(f"its tokenizer.json has the token {token!r}, unlike its base's")
