"""A decoder with a wrong shape, input or attribute is declined, or else runs within its memory."""

import onnx
import pytest

from greenroom import InputError, ModelError
from support import damage
from support.architectures import ARCHITECTURES, VOCABULARY, cross_inputs, sound, write
from support.seam import Sequence, open_decoder


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_damaged_decoder(tmp_path, generators, name):
    folder, outcomes = write(tmp_path, *ARCHITECTURES[name]), set()
    whole, cross = (folder / "decoder.onnx").read_bytes(), cross_inputs(folder, sound(0))
    for random in generators(10):
        model = onnx.load_from_string(whole)
        for _ in range(random.integers(1, 3)):
            damage.graph(model.graph, random)
        onnx.save(model, folder / "decoder.onnx")
        try:
            decoder = open_decoder(folder, "native", precision=damage.pick(["f32", "int4"], random))
            tokens = list(range(min(40, decoder.limits.context)))
            logits = Sequence(decoder, lambda _: cross).feed(tokens, [33, 1, 1])
        except (ModelError, InputError):
            outcomes.add("refused")
        else:
            assert logits.shape == (len(tokens), VOCABULARY)
    assert "refused" in outcomes
