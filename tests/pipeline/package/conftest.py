import numpy as np
import pytest

import greenroom


@pytest.fixture
def generate():
    """Four greedy tokens from a folder. A keyword such as `a__b` is the tensor `a.b`."""

    def run(folder, input_ids, **tensors):
        given = {name.replace("__", "."): np.float32(value) for name, value in tensors.items()}
        with greenroom.load(folder, in_process=True, backend="ort", threads=1, kv_pages=8) as pipe:
            options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
            return pipe.generate(input_ids=input_ids, tensors=given, **options).tokens

    return run
