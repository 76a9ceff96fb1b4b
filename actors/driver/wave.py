"""Work that is under way at the same time ends at the same time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Wave:
    """An encoder is slower than a decoder, which would get its outputs singly, and never batch."""

    def __init__(self) -> None:
        self._members = 0
        self._has_ended = asyncio.Event()

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        """Leaving waits until nobody is inside. Who fails or is cancelled holds nobody up."""
        has_ended = self._has_ended
        self._members += 1
        try:
            yield
        finally:
            self._members -= 1
            if not self._members:
                has_ended.set()
                self._has_ended = asyncio.Event()
        await has_ended.wait()
