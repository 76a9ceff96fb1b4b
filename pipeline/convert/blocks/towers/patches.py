"""Where each patch lies, when pictures and frames of any size are packed one after another.

They come frame by frame, and in a frame token by token, a token being a square of patches.
"""

from itertools import product

import numpy as np
from onnx import TensorProto

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.towers.integers import Integers
from greenroom.pipeline.convert.writer import GraphWriter

Span = tuple[Integers, Integers]  # the first and the last patch


class Patches:
    """From `grids`, each picture's (time, height, width). All its values are int64 [patches].

    With a `window`, the side of one in tokens, they describe the patches as `into_windows` sorts
    them: a window's lie together, so that each patch sees one range of keys.
    """

    def __init__(self, graph: GraphWriter, grids: str, merge: int, window: int | None) -> None:
        self._graph, self._merge = graph, merge
        shapes = Integers(graph, grids)
        sizes = shapes.op("ReduceProd", [1], keepdims=0)
        count = sizes.op("ReduceSum", keepdims=0)
        self._index = index = Integers(graph, graph.ints(0)).op("Range", count, 1)
        starts = sizes.op("CumSum", 0, exclusive=1)
        begun = index.op("Unsqueeze", [1]).op("GreaterOrEqual", starts)
        picture = begun.op("Cast", to=TensorProto.INT64).op("ReduceSum", [1], keepdims=0) - 1
        own = shapes.op("Gather", picture)
        self._height, self._width = (own.op("Gather", axis, axis=1) for axis in (1, 2))

        area = self._height * self._width
        in_frame = (index - starts.op("Gather", picture)) % area
        first = index - in_frame
        self.frame: Span = (first, first + area - 1)

        token, in_token = divmod(in_frame, merge**2)
        rows, columns = self._height // merge, self._width // merge
        if window is None:
            row, column = divmod(token, columns)
            self.window = self.frame
        else:
            row, column, (begin, end) = _in_windows(token, rows, columns, window)
            self.window = (first + begin * merge**2, first + end * merge**2 - 1)
            self._source = first + (row * columns + column) * merge**2 + in_token
        self._row = row * merge + in_token // merge
        self._column = column * merge + in_token % merge

    def into_windows(self, rows: str) -> str:
        """Sort a row for each patch."""
        return self._graph.op("Gather", rows, self._source.name)

    def out_of_windows(self, rows: str) -> str:
        """Put back a row for each token."""
        places, area = self._index.op("ScatterElements", self._source, self._index), self._merge**2
        tokens = places.op("Reshape", [-1, area]).op("Gather", 0, axis=1) // area
        return self._graph.op("Gather", rows, tokens.name)

    def angles(self, frequencies: Array) -> str:
        """[patches, 2 * frequencies]: those of the row, then those of the column."""
        graph = self._graph
        speeds = graph.constant("patch_frequencies", frequencies.astype(np.float32))
        halves = (graph.op("Mul", _column_of(at), speeds) for at in (self._row, self._column))
        return graph.op("Concat", *halves, axis=1)

    def stretched(self, table: str, side: int) -> str:
        """A table of side x side rows, laid corner to corner on each frame and read bilinearly."""
        graph, terms = self._graph, []
        axes = (
            _neighbours(self._row, self._height, side),
            _neighbours(self._column, self._width, side),
        )
        for (row, down), (column, across) in product(*axes):
            found = graph.widen(graph.op("Gather", table, (row * side + column).name))
            terms.append(graph.op("Mul", found, graph.op("Mul", down, across)))
        return graph.op("Sum", *terms)


def _in_windows(
    token: Integers, rows: Integers, columns: Integers, side: int
) -> tuple[Integers, Integers, tuple[Integers, Integers]]:
    """The row and column of a frame's n-th token, and where its window begins and ends.

    Windows go band by band, and those at the bottom and at the right are cut short.
    """
    band, in_band = divmod(token, columns * side)
    height = (rows - band * side).op("Min", side)
    window, in_window = divmod(in_band, height * side)
    width = (columns - window * side).op("Min", side)
    down, across = divmod(in_window, width)
    begin = token - in_window
    return band * side + down, window * side + across, (begin, begin + height * width)


def _neighbours(at: Integers, length: Integers, side: int) -> list[tuple[Integers, str]]:
    """The table's two nearest places along one axis, each with its share."""
    gaps = (length - 1).op("Max", 1)
    before, past = divmod(at * (side - 1), gaps)
    places = ((before, gaps - past), ((before + 1).op("Min", side - 1), past))
    whole = _column_of(gaps)
    return [(place, at.graph.op("Div", _column_of(part), whole)) for place, part in places]


def _column_of(numbers: Integers) -> str:
    """float32 [patches, 1]."""
    return numbers.graph.widen(numbers.op("Unsqueeze", [1]).name)
