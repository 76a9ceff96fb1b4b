"""One small, seeded change to a file's bytes, to a JSON value or to a graph."""

import copy
import os

import numpy as np
from onnx import helper, numpy_helper

ODD_VALUES = [None, -1, 0, 2**70, 0.5, True, "", "a.b", "%d", "\0", "\ud800", [], [[]], {}, {"": 1}]


def pick(items, random):
    return items[random.integers(len(items))]


def data(content, random):
    at, other = random.integers(len(content), size=2)
    inserted = [b"", random.bytes(1), random.bytes(4), content[other:][:12], b"\0", b'"', b"\n"]
    removed = pick([0, 1, 1, 1, 4, len(content)], random)
    return content[:at] + pick(inserted, random) + content[at + removed :]


def value(content, random):
    """A copy, in which one entry at any depth is gone, odd, or another's."""
    content = copy.deepcopy(content)
    places = list(_places(content))
    (holder, key), (source, other) = pick(places, random), pick(places, random)
    match random.integers(5):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copy.deepcopy(source[other])
        case _:
            holder[key] = pick(ODD_VALUES, random)
    return content


def _places(holder):
    if isinstance(holder, dict | list):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            yield from _places(holder[key])


def graph(graph, random):
    """In place."""
    node = pick([node for node in graph.node if node.input], random)
    attributes = [attribute for other in graph.node for attribute in other.attribute]
    weights = [tensor for tensor in graph.initializer if not tensor.external_data]
    match random.integers(7):
        case 0 | 1 if weights:
            _reshape(pick(weights, random), random)
        case 2:
            names = ["", *(v.name for v in (*graph.input, *graph.initializer))]
            names += [name for other in graph.node for name in other.output]
            node.input[random.integers(len(node.input))] = pick(names, random)
        case 3:
            node.op_type = pick(graph.node, random).op_type
        case 4:
            del node.input[random.integers(len(node.input)) :]
        case 5 if attributes:
            attribute = pick(attributes, random)
            odd = pick([0, 1, -3, 7, 2**40, 0.5, "text", [1, 2]], random)
            attribute.CopyFrom(helper.make_attribute(attribute.name, odd))
        case _:
            _resize(pick([*graph.input, *graph.output], random).type.tensor_type, random)


def _reshape(tensor, random):
    array = numpy_helper.to_array(tensor)
    off_by_one = np.maximum(array.shape + random.integers(-1, 2, array.ndim), 0).astype(int)
    shapes = [array.shape[::-1], array.shape[1:], (1, *array.shape), [0], [1], [16, 3], off_by_one]
    tensor.CopyFrom(numpy_helper.from_array(np.resize(array, pick(shapes, random)), tensor.name))


def _resize(port, random):
    axes = port.shape.dim
    if not axes or random.integers(4) == 0:
        axes.add().dim_value = 2
    elif random.integers(3) == 0:
        axes.pop()
    else:
        pick(axes, random).dim_value = pick([0, 1, 3, 1000], random)


def flip_a_bit(path, random):
    """In place, and with the file's size and mtime as they were."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[random.integers(len(content))] ^= 1 << int(random.integers(8))
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
