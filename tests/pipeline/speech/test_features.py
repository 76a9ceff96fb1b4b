"""The spectrogram against transformers' (see `make references`)."""

import json

import numpy as np
import pytest

from greenroom.pipeline.speech.features import LogMel
from support.recordings import REFERENCES, clip

REFERENCE = json.loads((REFERENCES / "log_mel.json").read_text())


@pytest.mark.parametrize("section", ["feature_extractor", "audio_processor"])
def test_a_section_of_the_processors_config_comes_first(tmp_path, section):
    (tmp_path / "processor_config.json").write_text(json.dumps({section: {"feature_size": 128}}))
    assert LogMel.read(tmp_path).shape == (1, 128, 3000)
    (tmp_path / "preprocessor_config.json").write_text('{"feature_size": 20}')
    assert LogMel.read(tmp_path).feature_size == 128
    (tmp_path / "processor_config.json").write_text('{"processor_class": "WhisperProcessor"}')
    assert LogMel.read(tmp_path).feature_size == 20


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['name']}, {c['mels']}")
def test_it_gives_transformers_features(case):
    features = LogMel(feature_size=case["mels"]).of(np.resize(clip(), case["samples"]))
    assert (features.shape, features.dtype) == ((1, case["mels"], 3000), np.float32)
    kept = features[0, :: case["mels"] // 8][:, REFERENCE["frames"]]
    np.testing.assert_allclose(kept, case["features"], rtol=0, atol=1e-4)
