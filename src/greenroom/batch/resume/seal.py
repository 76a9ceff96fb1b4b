"""Records that carry a checksum of themselves."""

import hashlib
import json
from typing import Any

_SEAL = "checksum"


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    return record | {_SEAL: hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16]}


def parsed(text: bytes) -> dict[str, Any]:
    """Empty unless it is a JSON object."""
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return saved if isinstance(saved, dict) else {}


def unsealed(saved: dict[str, Any], *, needs_seal: bool = True) -> dict[str, Any]:
    """Empty if the record has changed since it was sealed."""
    record = {name: value for name, value in saved.items() if name != _SEAL}
    is_whole = saved[_SEAL] == sealed(record)[_SEAL] if _SEAL in saved else not needs_seal
    return record if is_whole else {}
