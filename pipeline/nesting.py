"""The depth of a value from JSON, which must be bounded before anything recurses into it."""


def is_deeper_than(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not depth or any(is_deeper_than(child, depth - 1) for child in children)
