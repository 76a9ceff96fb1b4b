"""A kernel's parameters, read from its source. CuPy checks none of this; it only copies bytes."""

import re

import numpy as np

_SCALARS = {"int": np.int32, "float": np.float32}


class Signature:
    def __init__(self, source, name):
        self._source = re.sub(r"//.*", "", source)
        self.name = name
        parameters = re.search(rf"^KERNEL\(.*\) {name}\((.*?)\) \{{", self._source, re.MULTILINE)
        self.parameters = [self._declared(text) for text in parameters[1].split(",")]

    def pack(self, arguments):
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments")
        for value, (name, dtype) in zip(arguments, self.parameters, strict=True):
            if not isinstance(value, np.generic | np.ndarray) or value.size != 1:
                raise TypeError(f"{self.name}: {name} is not one NumPy value")
            if value.dtype != dtype:
                raise TypeError(f"{self.name}: {name} is {dtype}, but was given {value.dtype}")
        return b"".join(value.tobytes() for value in arguments)

    def _declared(self, text):
        kind, name = re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", text).groups()
        if kind.endswith("*"):
            return name, np.dtype(np.uint64)
        if kind in _SCALARS:
            return name, np.dtype(_SCALARS[kind])
        body = re.search(rf"struct {kind} \{{(.*?)\}};", self._source, re.DOTALL)[1]
        return name, np.dtype(list(map(self._declared, body.split(";")[:-1])), align=True)
