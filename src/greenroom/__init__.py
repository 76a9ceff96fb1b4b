"""A Ray runtime for generative models made of several ONNX graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from greenroom.pipeline.errors import (
    GreenroomError,
    InputError,
    ModelError,
    OverloadedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from greenroom.batch.stage import process
    from greenroom.pipe import Pipeline, load
    from greenroom.pipeline.results import Piece, Result
    from greenroom.pipeline.speech.transcript import Cue, Segment, Transcript, TranscriptPiece, Word
    from greenroom.serve.app import build_app

__all__ = [
    "Cue",
    "GreenroomError",
    "InputError",
    "ModelError",
    "OverloadedError",
    "Piece",
    "Pipeline",
    "Result",
    "Segment",
    "Transcript",
    "TranscriptPiece",
    "UnavailableError",
    "Word",
    "build_app",
    "load",
    "process",
]

# Loaded on first use, so that `--help` is instant and a worker imports only what it runs.
_LAZY = {
    "load": "pipe",
    "Pipeline": "pipe",
    "process": "batch.stage",
    "build_app": "serve.app",
    "Piece": "pipeline.results",
    "Result": "pipeline.results",
    "Word": "pipeline.speech.transcript",
    "Cue": "pipeline.speech.transcript",
    "Segment": "pipeline.speech.transcript",
    "Transcript": "pipeline.speech.transcript",
    "TranscriptPiece": "pipeline.speech.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
