"""Models with real weights, which a machine without a network may not have."""

import pytest

from greenroom import GreenroomError
from greenroom.pipeline.convert.shards import SINGLE_FILE
from greenroom.pipeline.store import hub
from greenroom.pipeline.store.store import locate


def package_or_skip(model):
    try:
        hub.fetch(model, None, [SINGLE_FILE], progress=False)  # so the Hub's cache keeps it
        return locate(model)
    except GreenroomError as error:
        if not (error.retryable or "unknown model" in str(error)):
            raise
        pytest.skip(f"needs the model: {error}")
