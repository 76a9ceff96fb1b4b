"""The spectrogram against transformers' (see `make references`)."""

import json

import numpy as np
import pytest

from greenroom.pipeline.speech.features import LogMel
from support.recordings import REFERENCES, clip

REFERENCE = json.loads((REFERENCES / "log_mel.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['name']}, {c['mels']}")
def test_it_gives_transformers_features(case):
    features = LogMel(feature_size=case["mels"]).of(np.resize(clip(), case["samples"]))
    assert (features.shape, features.dtype) == ((1, case["mels"], 3000), np.float32)
    kept = features[0, :: case["mels"] // 8][:, REFERENCE["frames"]]
    np.testing.assert_allclose(kept, case["features"], rtol=0, atol=1e-4)
