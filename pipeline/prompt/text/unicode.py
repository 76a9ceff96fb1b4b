"""Python's strings may hold half a character, as where JavaScript has cut one. UTF-8 may not."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Two halves that belong together are joined, and any other becomes U+FFFD."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def without_start_of(marker: str, text: str) -> str:
    """A stream's text, less an end that may turn out to be the marker."""
    starts = (marker[:length] for length in range(min(len(marker) - 1, len(text)), 0, -1))
    return text.removesuffix(next(filter(text.endswith, starts), ""))
