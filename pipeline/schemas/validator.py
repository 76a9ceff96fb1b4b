"""A program: reads `[schema]` or `[schema, value]`, and prints what is wrong, if anything.

A schema's patterns and references can take for ever, and only a process can be stopped.
"""

import json
import sys

from jsonschema_rs import ReferencingError, ValidationError, validator_for


def main() -> None:
    schema, *values = json.load(sys.stdin)
    try:
        validator = validator_for(schema, validate_formats=False, offline=True)
        for value in values:
            validator.validate(value)
    except ValidationError as error:
        place = ".".join(map(str, error.instance_path))
        print(json.dumps(f"{place}: {error.message}".removeprefix(": ")))
    except (ReferencingError, ValueError) as error:
        print(json.dumps(str(error)))


if __name__ == "__main__":
    main()
