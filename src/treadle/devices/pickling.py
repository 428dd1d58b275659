"""Functions and their arguments on their way to another process of the same Python."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
