from functools import partial

import pytest

from support import architectures, bidirectional
from support.architectures import ARCHITECTURES, GROUPED, Decoder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    layers = {
        "dense": (GROUPED, Decoder.mlp),
        "windowed": (partial(GROUPED, local_window_size=20), Decoder.mlp, GROUPED),
        "hybrid": ARCHITECTURES["hybrid"],
        "experts": ARCHITECTURES["experts"],
    }
    made = {n: architectures.write(tmp_path_factory.mktemp(n), *own) for n, own in layers.items()}
    return made | {"bidirectional": bidirectional.write(tmp_path_factory.mktemp("spans"))}
