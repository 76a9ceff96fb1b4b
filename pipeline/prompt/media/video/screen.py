"""A frame as a player shows it: upright, with square pixels, in sRGB's range, on white."""

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

_MOST_STRETCH = 4  # more is a slip of the writer
_HIGH_DYNAMIC_RANGE = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_STANDARD_RANGE = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
# By the signs of the display matrix's upper left corner.
_TURNS: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class Screen:
    def __init__(self, stream: av.VideoStream) -> None:
        wideness = stream.sample_aspect_ratio or 1
        self._wideness = wideness if 1 / _MOST_STRETCH <= wideness <= _MOST_STRETCH else 1
        self._reformatter = VideoReformatter()  # it keeps the tables that map tones

    def size_of(self, frame: av.VideoFrame) -> tuple[int, int]:
        width, height = self._stretched(frame)
        is_on_its_side = (corner := _corner(frame)) in _TURNS and not corner[0]
        return (height, width) if is_on_its_side else (width, height)

    def show(self, frame: av.VideoFrame) -> Image.Image:
        has_alpha = any(component.is_alpha for component in frame.format.components)
        converted = self._reformatter.reformat(
            frame,
            format="rgba" if has_alpha else "rgb24",
            src_color_range=frame.color_range,
            **(_STANDARD_RANGE if frame.color_trc in _HIGH_DYNAMIC_RANGE else {}),
        )
        image = Image.fromarray(converted.to_ndarray())
        if has_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("RGB").resize(self._stretched(frame))
        turn = _TURNS.get(_corner(frame))
        return image if turn is None else image.transpose(turn)

    def _stretched(self, frame: av.VideoFrame) -> tuple[int, int]:
        wideness = self._wideness
        return round(frame.width * max(wideness, 1)), round(frame.height / min(wideness, 1))


def _corner(frame: av.VideoFrame) -> tuple[int, ...]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return ()
    return tuple(np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]).tolist())
