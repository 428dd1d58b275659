"""What a model can call: a schema for it to read, and the answer to each of its calls."""

import functools
import inspect
import json
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from treadle.errors import InputError, suggest, summary
from treadle.records import Played
from treadle.rollout.user_calls import as_parts, call


class ToolFailed(Exception):
    """A server's own words on a call, which the model reads as they are."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # A JSON schema.
    run: Callable[[dict[str, Any]], Awaitable[Any]]

    @staticmethod
    def of(function: Any, fixed: Mapping[str, Any] = {}) -> "Tool":
        """The model neither sees nor sets the `fixed` arguments."""
        name = getattr(function, "__name__", "")
        try:
            adapter = TypeAdapter(function)
            parameters = adapter.json_schema()
        except PydanticUserError as error:
            raise InputError(f"the type hints of `{name}` have no JSON schema: {summary(error)}") from None
        if not name.isidentifier() or parameters.get("type") != "object":
            raise InputError(f"`{name}` must be a named function whose parameters can be given by name.")
        properties = parameters["properties"]
        for key in sorted(fixed.keys() - properties.keys()):
            raise InputError(f"the args of `{name}` name `{key}`, which is no parameter. {suggest(key, properties)}")
        for key in fixed:
            del properties[key]
            parameters["required"] = [other for other in parameters.get("required", ()) if other != key]
        for described in properties.values():
            described.pop("title", None)
        checked = functools.partial(call, adapter.validate_python)
        return Tool(name, inspect.getdoc(function) or "", parameters, lambda given: checked(given | dict(fixed)))


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"two of them have the same name, `{tool.name}`.")

    @property
    def schemas(self) -> list[dict[str, Any]]:
        described = (
            {"name": it.name, "description": it.description, "parameters": it.parameters} for it in self._tools.values()
        )
        return [{"type": "function", "function": function} for function in described]

    async def answer(self, name: str, arguments: str, played: Played) -> Any:
        """What the tool returned, or else what went wrong, as text. That is also counted in `played`."""
        if name not in self._tools:
            played.wrong_calls += 1
            return f"There is no such tool. Use: {', '.join(self._tools)}."
        if not isinstance(given := json.loads(arguments), dict):
            played.wrong_calls += 1
            return "The arguments of a call are a JSON object."
        try:
            return await self._tools[name].run(given)
        except Exception as error:
            if isinstance(error, ValidationError) and error.title.startswith("call["):
                played.wrong_calls += 1
            else:
                played.tool_errors += 1
                played.tracebacks.setdefault(name, traceback.format_exc())
            kind = "" if isinstance(error, ToolFailed) else f"{type(error).__name__}: "
            return kind + str(error).strip()[:1000]


def as_content(result: Any) -> str | list[dict[str, Any]]:
    """Of the message that answers a call."""
    if parts := as_parts(result):
        return parts
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
