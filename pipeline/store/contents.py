"""What a repository or a folder holds, told from the names of its files."""

import os
from collections.abc import Collection
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path, PurePath

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.layouts.variants import choose, names_folder, variants
from greenroom.pipeline.package.reader import DESCRIPTIONS

_DEEPEST = 4
_MOST_FOLDERS = 1000  # a mistyped model may be anyone's home folder
_SETTINGS = (".json", ".jinja")
_TEMPLATES = "additional_chat_templates"
_CHECKPOINTS = ("*.safetensors", "*.gguf", "*.h5", "*.msgpack", "*.pt", "*.pth", "*pytorch_model*")


class Contents:
    """`files` are paths within it. `name` is for messages."""

    def __init__(self, name: str, files: Collection[str]) -> None:
        self.name = name
        self.files = frozenset(files)

    @staticmethod
    def of_folder(folder: Path) -> "Contents":
        files: list[str] = []
        for place, inner, names in islice(os.walk(folder), _MOST_FOLDERS):
            path = Path(place).relative_to(folder)
            files += (str(path / name) for name in names)
            may_descend = len(path.parts) < _DEEPEST
            inner[:] = sorted(name for name in inner if may_descend and name[0] != ".")
        return Contents(str(folder), files)

    @property
    def is_described(self) -> bool:
        return not self.files.isdisjoint(DESCRIPTIONS)

    @property
    def is_export(self) -> bool:
        return "config.json" in self.files and bool(variants(self.files))

    @property
    def is_checkpoint(self) -> bool:
        return "config.json" in self.files and self._has_weights("model*.safetensors")

    def within(self, folder: str) -> "Contents":
        inside = [f.removeprefix(f"{folder}/") for f in self.files if f.startswith(f"{folder}/")]
        return Contents(f"{self.name}/{folder}", inside)

    def inner_packages(self) -> list[str]:
        """The subfolders that hold a package each."""
        paths = map(PurePath, self.files)
        marked = {str(p.parent) for p in paths if p.name in (*DESCRIPTIONS, "config.json")}
        inner = {folder: self.within(folder) for folder in sorted(marked - {"."})}
        return [name for name, inside in inner.items() if inside.is_described or inside.is_export]

    def chosen_folder(self, variant: str | None) -> str | None:
        """The subfolder that `variant` names, or the only one where there is no other model."""
        own = variants(self.files) if self.is_export and not self.is_described else []
        if variant in own or (variant == "quantized" and own):
            return None
        inner = self.inner_packages()
        listed = ", ".join([*own, *inner])
        if not variant:
            if len(inner) > 1 or (inner and self._has_weights("*.onnx", *_CHECKPOINTS)):
                problem = f"{self.name} has its packages in folders"
                raise ModelError(f"{problem}; `--variant` chooses one of: {listed}")
            return next(iter(inner), None)
        named = [folder for folder in inner if PurePath(folder) == PurePath(variant)]
        named = named or [folder for folder in inner if names_folder(variant, PurePath(folder))]
        if inner and len(named) != 1:
            problem = "more than one" if named else "no"
            raise InputError(f"there is {problem} variant {variant!r}; there are: {listed}")
        return next(iter(named), None)

    def needed_files(self, variant: str | None) -> list[str]:
        """Those that running this package needs."""
        if self.is_described:
            # A graph's weight files may have any name, so we leave out only what is surely not one.
            return [f for f in self.files if not any(fnmatch(f, other) for other in _CHECKPOINTS)]
        beside = [file for file in self.files if file.rpartition("/")[0] in ("", _TEMPLATES)]
        # Weight files continue their graph's name: model.onnx_data, model.onnx_data_1 and so on.
        graphs = tuple(choose(self.files, variant).values())
        settings = [file for file in beside if file.endswith(_SETTINGS)]
        return [*settings, *(file for file in self.files if file.startswith(graphs))]

    def _has_weights(self, *patterns: str) -> bool:
        return any(fnmatch(file, p) for file in self.files if "/" not in file for p in patterns)


def refuse_adapter(name: object, files: Collection[str]) -> None:
    """Beside a model's own weights, it may or may not have been merged into them."""
    weights = sorted(file for file in files if fnmatch(file, "adapter_model[.-]*"))
    if weights and "adapter_config.json" in files:
        raise ModelError(
            f"{name} has an adapter (adapter_config.json, {weights[0]}) beside a model; "
            "move the adapter to a folder of its own, and give that with `--adapter`"
        )
