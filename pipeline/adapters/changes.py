"""From an adapter's tensors to the decoder's products that they change. None is left unused."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Factors
from greenroom.pipeline.adapters.config import MERGE_INSTEAD, AdapterConfig
from greenroom.pipeline.convert.blocks.models.language import own_name
from greenroom.pipeline.convert.modules import Site, linear_modules, stored_weight
from greenroom.pipeline.convert.shards import FLOATS, Shards
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import is_file
from greenroom.pipeline.package.adapter import WEIGHT_FILE, Adapter
from greenroom.pipeline.package.fingerprint import adapter_digest, file_identity
from greenroom.pipeline.package.graph import Graph

MAX_RANK = 1024

_COMPARED_ROWS = 1024
_CHANGED = "its files have changed since it was loaded"
_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(\.default)?\.weight")

Changes = Mapping[str, Factors]  # by the tensor that the product gives


def changes_to(decoder: Graph, adapters: Sequence[Adapter]) -> list[Changes]:
    """Little is read but the files' headers."""
    with blaming(adapters[0]):
        modules = linear_modules(decoder)
    changes = []
    for adapter in adapters:
        with blaming(adapter):
            changes.append(_Reader(adapter, decoder).changes(modules))
    return changes


@contextmanager
def blaming(adapter: Adapter) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        name = f"{adapter.name!r} " if adapter.name else ""
        raise ModelError(f"the adapter {name}in {adapter.folder}: {error}") from None


class _Reader:
    def __init__(self, adapter: Adapter, decoder: Graph) -> None:
        self._adapter, self._decoder = adapter, decoder
        self._config = AdapterConfig.read(adapter.folder)
        if not is_file(adapter.folder / WEIGHT_FILE):
            advice = "a .bin is a pickle, which is never read, so save it again with peft"
            raise ModelError(f"it has no {WEIGHT_FILE}; {advice}")
        self._tensors = Shards(adapter.folder, [WEIGHT_FILE])
        self._edition = _edition_of(adapter.folder)
        if adapter_digest(adapter.folder) != adapter.digest:
            raise ModelError(_CHANGED)

    def changes(self, modules: Mapping[str, list[Site]]) -> Changes:
        pairs: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted(self._tensors):
            factor = _FACTOR.fullmatch(name.removeprefix(_WRAPPER))
            if factor and factor["half"] not in pairs[factor["module"]]:
                pairs[factor["module"]][factor["half"]] = name
            elif not self._is_copy(name):
                raise ModelError(f"{name} cannot be applied; {MERGE_INSTEAD}")
        if not pairs:
            raise ModelError(f"{WEIGHT_FILE} has no lora_A and lora_B")

        changes: dict[str, Factors] = {}
        for module, pair in pairs.items():
            if missing := {"A", "B"} - pair.keys():
                raise ModelError(f"{module} has no lora_{min(missing)}")
            sites = modules.get(own_name(module), [])
            # Training on text leaves a tower's factors as they began, where they change nothing.
            if not sites and self._numbers(pair["B"]).any():
                problem = "is not a linear layer of this model's decoder, outside its experts"
                raise ModelError(f"{module} {problem}; {MERGE_INSTEAD}")
            for site in sites:
                if site.result in changes:
                    raise ModelError(f"it has {module} under two names")
                changes[site.result] = self._factors(module, pair["A"], pair["B"], site)
        return changes

    def _factors(self, module: str, down: str, up: str, site: Site) -> Factors:
        if field := self._config.left_out_by(module):
            raise ModelError(f"it has {down}, which its config's {field} leaves out")
        if (rank := self._config.rank(module)) > MAX_RANK:
            raise ModelError(f"{module} has the rank {rank:,}; the limit is {MAX_RANK:,}")
        for name, wanted in ((down, (rank, site.inputs)), (up, (site.outputs, rank))):
            if (shape := self._tensors.array(name, None, FLOATS).shape) != wanted:
                problem = f"{name} has the shape {shape}, not {wanted}"
                raise ModelError(f"{problem}: {self._likely_cause(fits_rank=rank in shape)}")
        return Factors(rank, partial(self._load, down, up, self._config.scale(module), site))

    def _likely_cause(self, *, fits_rank: bool) -> str:
        if not fits_rank:
            return "its config gives another rank"
        if is_file(self._decoder.path.with_name("config.json")):
            return "it is for another base"
        return "it is for another base, or this package is old: `greenroom pull` converts it anew"

    def _load(self, down: str, up: str, scale: float, site: Site) -> tuple[Array, Array]:
        with blaming(self._adapter):
            first, second = self._numbers(down), self._numbers(up) * scale
        return site.edit_inputs(first).T, site.edit_outputs(second.T)

    def _numbers(self, name: str) -> Array:
        self._check_unchanged()  # reading the map of a file that has shrunk would kill the process
        numbers = self._tensors.array(name, None, FLOATS).astype(np.float32)
        self._tensors.release()
        self._check_unchanged()
        if not np.isfinite(numbers).all():
            raise ModelError(f"{name} holds NaN or infinity")
        return numbers

    def _check_unchanged(self) -> None:
        """Factors are read only once the base is packed, which may take minutes."""
        if _edition_of(self._adapter.folder) != self._edition:
            raise ModelError(_CHANGED)

    def _is_copy(self, name: str) -> bool:
        """PEFT saves the base's own head or table of tokens beside factors for either.

        It is rounded to the type in which the base was loaded for training.
        """
        own = own_name(name.removeprefix(_WRAPPER).replace(".base_layer.", "."))
        if (stored := stored_weight(self._decoder, own)) is None:
            return False
        saved = self._tensors.array(name, None, FLOATS)
        blocks = [slice(at, at + _COMPARED_ROWS) for at in range(0, len(stored), _COMPARED_ROWS)]
        return saved.shape == stored.shape and any(
            all(np.array_equal(stored[rows].astype(dtype), saved[rows]) for rows in blocks)
            for dtype in (stored.dtype, np.float16, ml_dtypes.bfloat16)
        )


def _edition_of(folder: Path) -> str | None:
    with suppress(OSError):
        return file_identity(folder / WEIGHT_FILE)
    return None
