"""Messages and tools in the one form that templates are given, whether a file, an agent or a client wrote them."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from treadle.errors import InputError
from treadle.records import Message
from treadle.system.files import is_unicode

Tools = Sequence[dict[str, Any]]  # As OpenAI's API has them.
_LITERAL = ("default", "const", "enum", "examples")  # The keys of a JSON schema whose values are data.


def normal_message(message: Message) -> Message:
    """With no key that is null, and each call's arguments as an object."""
    normal = {key: value for key, value in message.items() if value is not None}
    normal.setdefault("content", "")
    calls = _decoded(normal.pop("tool_calls", None))
    if calls:
        normal["tool_calls"] = [_normal_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return normal


def normal_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A null is no schema. It is what a table leaves where only other rows have a key."""
    normal = _without_nulls(tool)
    if isinstance(function := normal.get("function"), dict) and "parameters" in function:
        function["parameters"] = _decoded(function["parameters"])
    return normal


def with_arguments_as_text(message: Message) -> Message:
    """For the templates that paste a call's arguments in as they are."""
    calls = [
        call | {"function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _normal_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError("a tool call needs a `function` with a `name`.")
    given = function.get("arguments", function.get("parameters"))
    normal = {"type": "function", "function": {"name": function["name"], "arguments": _decoded(given or {})}}
    return {"id": call["id"], **normal} if call.get("id") else normal


def _decoded(value: Any) -> Any:
    """An object or a list that was given as JSON text. Any other text stays as it is."""
    decoded = None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        decoded = json.loads(value)
    if not isinstance(decoded, dict | list):
        return value
    if not is_unicode(_as_text(decoded)):
        raise InputError("a tool's or a tool call's JSON holds half of a Unicode surrogate pair.")
    return decoded


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_nulls(schema: Any, names: bool = False) -> Any:
    """With `names`, its keys are those of properties, and a `default` among them is no keyword."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    literal = () if names else _LITERAL
    return {
        key: value if key in literal else _without_nulls(value, key == "properties" and not names)
        for key, value in schema.items()
        if value is not None or key in literal[:2]
    }


def with_call_ids(messages: Sequence[Message], prefix: str) -> list[Message]:
    """Each call's id is that prefix, with its tool's NAME, and then its number. Its result gets the same."""
    ids: dict[str, str] = {}
    numbers, renamed = itertools.count(), []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given, start = str(call.get("id")), prefix.replace("NAME", call["function"]["name"])
            numbered = f"{start}{next(numbers)}"
            ids[given] = given if given.startswith(start) else numbered
            calls.append(call | {"id": ids[given]})
        if answered := ids.get(str(message.get("tool_call_id", ""))):
            message = message | {"tool_call_id": answered}
        renamed.append(message | {"tool_calls": calls} if calls else message)
    return renamed


def with_joined_users(messages: Sequence[Message]) -> list[Message]:
    """For the templates in which the user never speaks twice in a row."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


_INSTRUCTION = "You can call these tools:\n{}\nTo call one, write {}."
_HERMES_CALL = '<tool_call>{"name": "its name", "arguments": {...}}</tool_call>'


def spelt_out(messages: Sequence[Message], tools: Tools, own_call: str = "") -> list[Message]:
    """For a template that knows no tools: they, their calls and their results, as plain messages.

    One that does write calls and results keeps them, and `own_call` shows the model how.
    """
    plain = list(messages) if own_call else [_plain(message) for message in messages]
    if not tools:
        return plain
    described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instruction = _INSTRUCTION.format(described, own_call or _HERMES_CALL)
    if plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{instruction}"}, *plain[1:]]
    return [{"role": "system", "content": instruction}, *plain]


def _plain(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
    blocks = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *blocks]))}


def text_of(content: str | list[dict[str, Any]]) -> str:
    """A message's content for people and rewards to read."""
    return content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)
