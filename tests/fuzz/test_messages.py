"""A damaged message between actors is a map, or one error."""

import numpy as np

from greenroom import GreenroomError
from greenroom.actors import wire
from support import damage


def test_a_damaged_message(generators):
    tensors = {"a": np.ones((2, 3), np.float16), "b": np.array(["x"]), "c": np.zeros((0, 2), bool)}
    whole, outcomes = wire.pack({"tokens": [1, 2], "bias": {3: 0.5}, **tensors}), set()
    for random in generators(2000):
        try:
            outcomes.add(type(wire.unpack(damage.data(whole, random))))
        except GreenroomError as error:
            outcomes.add(str(error).partition(":")[0])
    assert outcomes == {dict, "a message between actors is damaged"}
