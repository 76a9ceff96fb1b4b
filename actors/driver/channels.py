"""The transcripts of a recording's channels, as one."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from operator import attrgetter

from greenroom.pipeline.speech.transcript import Segment, Transcript, TranscriptPiece

Pieces = AsyncGenerator[TranscriptPiece]


async def by_turns(channels: Sequence[Pieces]) -> Pieces:
    """Segments in the order of their starts: each waits until every channel has got that far."""
    heard = dict.fromkeys(channels, 0.0)  # seconds, of those that go on
    waiting: list[Segment] = []
    given: list[Segment] = []
    results: list[Transcript] = []
    async with AsyncExitStack() as stack:
        for channel in channels:
            await stack.enter_async_context(aclosing(channel))
        while heard:
            piece = await anext(slowest := min(heard, key=heard.__getitem__))
            heard[slowest], total = piece.progress
            if piece.result:
                results.append(piece.result)
                del heard[slowest]
            waiting = sorted([*waiting, *piece.segments], key=attrgetter("start", "channel"))
            if heard:
                settled = min(heard.values())
                ready = [segment for segment in waiting if segment.start < settled]
                given, waiting = given + ready, waiting[len(ready) :]
                yield TranscriptPiece(segments=ready, progress=(settled, total))

    wordiest = max(results, key=lambda result: len(result.tokens))
    result = Transcript.of(given + waiting, wordiest.language, wordiest.duration)
    yield TranscriptPiece(segments=waiting, progress=piece.progress, result=result)
