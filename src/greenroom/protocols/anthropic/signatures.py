"""A thought's signature. Anthropic's proves who thought, and ours proves nothing.

Clients drop a thought that has none. Like Anthropic's, it brings back a thought that was omitted,
which a model needs between its calls.
"""

import base64

_MARK = "greenroom:"


def signature(omitted: str) -> str:
    return _MARK + base64.b64encode(omitted.encode()).decode()


def thought_in(signature: str) -> str:
    """None is in another server's, as where a conversation began elsewhere."""
    if not signature.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
