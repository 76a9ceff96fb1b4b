"""Small ICC profiles, whose effect can be worked out by hand."""

import struct
from itertools import product

import numpy as np

# sRGB's primaries, in the XYZ under D50 that profiles meet in.
_PRIMARIES = np.array(
    [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]]
)
_LINEAR = b"curv" + bytes(8)


def in_srgb(light):
    """The levels from 0 to 255 that show these intensities from 0 to 1."""
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def linear_bgr():
    """Its channels are intensities of sRGB's blue, green and red."""
    tags = {f"{name}XYZ": _xyz(colour) for name, colour in zip("bgr", _PRIMARIES, strict=True)}
    return _profile(b"mntr", b"RGB ", tags | {f"{name}TRC": _LINEAR for name in "rgb"})


def linear_grey():
    return _profile(b"mntr", b"GRAY", {"kTRC": _LINEAR})


def linear_inks():
    """Each ink takes away that share of the light: cyan of red, and so on, and black of all."""
    corners = np.array([*product([0, 1], repeat=4)])
    grid = ((1 - corners[:, :3]) * (1 - corners[:, 3:])) @ _PRIMARIES
    ramp = struct.pack(">2H", 0, 65535)
    head = b"mft2" + bytes(4) + bytes([4, 3, 2, 0]) + _fixed(np.eye(3)) + struct.pack(">2H", 2, 2)
    table = head + 4 * ramp + np.rint(grid * 32768).astype(">u2").tobytes() + 3 * ramp
    return _profile(b"scnr", b"CMYK", {"A2B0": table})


def _fixed(numbers):
    return np.rint(numbers * 65536).astype(">i4").tobytes()


def _xyz(colour):
    return b"XYZ " + bytes(4) + _fixed(colour)


def _profile(device, space, tags):
    white = _PRIMARIES.sum(axis=0)
    tags = tags | {"wtpt": _xyz(white)}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += name.encode() + struct.pack(">II", start + len(body), len(content))
        body += content
    fields = (start + len(body), 0x0210_0000, device, space, b"XYZ ", b"acsp", _fixed(white))
    return struct.pack(">I4xI4s4s4s12x4s28x12s48xI", *fields, len(tags)) + table + body
