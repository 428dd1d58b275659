"""`treadle schema`."""

import json


def schema() -> None:
    """Print the config's JSON Schema, for an editor."""
    from treadle.config.serialize import json_schema

    print(json.dumps(json_schema(), indent=1))
