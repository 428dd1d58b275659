"""A prompt, in any of the ways that people write one, as chat messages."""

import json
import re
from typing import Any

from treadle.data.columns import column, normal
from treadle.errors import InputError
from treadle.records import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ALIASES = {"human": "user", "observation": "tool", "tool_response": "tool", "function_call": "tool_call"}
_ALIASES |= dict.fromkeys(("gpt", "bot", "model"), "assistant")
_MEDIA_TAG = re.compile(r"<(img|audio|video)>[^<>\s]+</\1>")
_MEDIA_PART = re.compile("image|audio|video")


def as_messages(prompt: Any) -> list[Message]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": as_text(prompt)}]
    if not prompt:
        raise InputError("this row's list of messages is empty.")
    return [message for number, given in enumerate(prompt, 1) for message in _messages(given, number)]


def as_text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(column(part, "text"), str) for part in content):
        content = "".join(column(part, "text") for part in content)
    if not isinstance(content, str | int | float):
        kinds = " ".join(str(column(part, "type")) for part in content) if isinstance(content, list) else ""
        found = _MEDIA_PART.search(kinds)
        what = f"`{found[0]}` content" if found else json.dumps(content)[:60]
        raise InputError(f"this row's prompt holds {what}, but Treadle trains on text alone.")
    text = str(content)
    if found := _MEDIA_TAG.search(text):
        kind = found[1].replace("img", "image")
        raise InputError(
            f"this row's prompt holds `{kind}` content, in <{found[1]}>, but Treadle trains on text alone."
        )
    return text


def _messages(given: Any, number: int) -> list[Message]:
    """One message, or the two of an exchange."""
    if isinstance(given, list) and len(given) == 2:
        given = {"human": given[0], "assistant": given[1]}
    role = column(given, "role") or column(given, "from")
    if role is None and (asked := column(given, "human") or column(given, "user")) is not None:
        said = {"user": asked, "assistant": column(given, "assistant")}
        return [{"role": role, "content": as_text(text)} for role, text in said.items() if text is not None]
    role = str(role).strip().lower()
    role = _ALIASES.get(role, role)
    content = column(given, "content")
    content = column(given, "value") if content is None else content
    if role == "tool_call":
        return [{"role": "assistant", "content": "", "tool_calls": _calls(content, number)}]
    if role not in _ROLES:
        raise InputError(f"message {number} needs a `content` and a `role` that is one of: {', '.join(_ROLES)}.")
    if content is None and not given.get("tool_calls"):
        raise InputError(f"message {number} has no `content`.")
    # Arrow gives each message the keys of all the others, as nulls.
    rest = {k: v for k, v in given.items() if v is not None and normal(k) not in ("role", "from", "content", "value")}
    return [{"role": role, "content": "" if content is None else as_text(content), **rest}]


def _calls(content: Any, number: int) -> list[dict[str, Any]]:
    try:
        calls = json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        raise InputError(f"message {number} is a tool call, but its content is not JSON.") from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
