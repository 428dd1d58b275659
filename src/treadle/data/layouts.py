"""Where a row keeps its prompt and its gold answer: what people call their columns, and how they write messages."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from treadle.chat.answers import last_box, untagged
from treadle.chat.messages import text_of
from treadle.config.data import Columns, DataConfig
from treadle.data.images import folder_of, with_images
from treadle.errors import InputError
from treadle.records import Message

log = logging.getLogger(__name__)

Row = dict[str, Any]

CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = (*CONVERSATION, "prompt", "question", "problem", "query", "instruction", "input")
ANSWER = ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "solution", "label")
ANSWER += ("answers", "answer_key", "target", "targets")  # type: ignore[assignment]
RESPONSE = ("response", "output", "completion", "text", "content")
SYSTEM = ("system", "system_prompt")
IMAGES = ("images", "image")
OTHER_MEDIA = ("audio", "audios", "video", "videos")
# A table's cell holds these as JSON, or as Python prints them.
NESTED = (*CONVERSATION, "prompt", "teacher_prompt", "history", "tools", "chat_template_kwargs")
NESTED += ("reward_model", "extra_info", "metadata", "env_config")  # type: ignore[assignment]


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    """`Ground Truth` and `groundTruth` are `ground_truth`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip(" \t\n\xa0\ufeff\u200b:*#")).lower()


def column(row: Any, name: str) -> Any:
    """A column's value, however its name is spelt, or None. A dotted name reaches into an object."""
    if not isinstance(row, (dict, Mapping)):  # The first is much quicker to check.
        return None
    key = name if name in row else _spelling(tuple(row), name)
    if key is not None:
        return None if row[key] != row[key] else row[key]  # pandas writes an empty cell as NaN.
    if "." not in name:
        return None
    outer, inner = name.split(".", 1)
    return column(column(row, outer), inner)


@functools.lru_cache(maxsize=256)  # Most rows have the same columns, and most names are not among them.
def _spelling(keys: tuple[str, ...], name: str) -> str | None:
    return next((key for key in keys if normal(key) == normal(name)), None)


_ROLES = ("system", "developer", "user", "assistant", "tool")
_ALIASES = {"human": "user", "observation": "tool", "tool_response": "tool", "function_call": "tool_call"}
_ALIASES |= dict.fromkeys(("gpt", "bot", "model"), "assistant")
_MEDIA_TAG = re.compile(r"<(audio|video)>[^<>\s]+</\1>")
_MEDIA_PART = re.compile("image|audio|video")


def as_messages(prompt: Any) -> list[Message]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": _content(prompt)}]
    if not prompt:
        raise InputError("this row's list of messages is empty.")
    return [message for number, given in enumerate(prompt, 1) for message in _messages(given, number)]


def _content(content: Any) -> str | list[dict[str, Any]]:
    """Text, unless it has an image among its parts."""
    if not (isinstance(content, list) and any(map(_is_image, content))):
        return as_text(content)
    return [{"image": part} if _is_image(part) else {"text": as_text([part])} for part in content]


def _is_image(part: Any) -> bool:
    kind = column(part, "type")
    return kind in ("image", "image_url") or (kind is None and column(part, "image") is not None)


def as_text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(column(it, "text"), str) and not _is_image(it) for it in content):
        content = "".join(column(part, "text") for part in content)
    if not isinstance(content, str | int | float):
        kinds = " ".join(str(column(part, "type")) for part in content) if isinstance(content, list) else ""
        found = _MEDIA_PART.search(kinds)
        what = f"`{found[0]}` content" if found else json.dumps(content)[:60]
        raise InputError(f"this row's prompt holds {what}, where Treadle takes text and images.")
    text = str(content)
    if found := _MEDIA_TAG.search(text):
        raise InputError(f"this row's prompt holds `{found[1]}` content, where Treadle takes text and images.")
    return text


def _messages(given: Any, number: int) -> list[Message]:
    """One message, or the two of an exchange."""
    if isinstance(given, list) and len(given) == 2:
        given = {"human": given[0], "assistant": given[1]}
    role = column(given, "role") or column(given, "from")
    if role is None and (asked := column(given, "human") or column(given, "user")) is not None:
        said = {"user": asked, "assistant": column(given, "assistant")}
        return [{"role": role, "content": _content(text)} for role, text in said.items() if text is not None]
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
    return [{"role": role, "content": "" if content is None else _content(content), **rest}]


def _calls(content: Any, number: int) -> list[dict[str, Any]]:
    try:
        calls = json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        raise InputError(f"message {number} is a tool call, but its content is not JSON.") from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]


def understand(row: Row, data: DataConfig, file: str = "") -> tuple[list[Message], Any]:
    """A row's messages, which end before the reply, and its gold answer or None."""
    columns = data.columns
    messages, reply = _conversation(row, data)
    if reply is not None and (prompt_column(row, columns) not in CONVERSATION or answer_column(row, columns, True)):
        log.warning(
            "Some prompts end with an assistant message, which is taken off them. "
            "If the model is to go on from it, set data.prefill=true."
        )
    return completed(messages, row, data, file), answer_of(row, columns, reply)


def completed(messages: list[Message], row: Row, data: DataConfig, file: str) -> list[Message]:
    """With the row's images and its system prompt."""
    for name in OTHER_MEDIA:
        if column(row, name):
            raise InputError(f"this row has `{name}`, but Treadle takes only text and images.")
    messages = illustrated(messages, row, file)
    if not any(message["role"] == "user" and text_of(message["content"]).strip() for message in messages):
        raise InputError("this row's prompt is empty: it needs a user message with some text.")
    own = value_of(row, first_of(row, SYSTEM))
    system = as_text(own) if own not in (None, "") else data.system
    if system is not None and messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def illustrated(messages: list[Message], row: Row, file: str) -> list[Message]:
    names = [name for name in IMAGES if _spelling(tuple(row), name)]
    if not messages or not (
        names or any("<img>" in it["content"] or isinstance(it["content"], list) for it in messages)
    ):
        return messages
    listed: Any = next(filter(None, (column(row, name) for name in names)), []) if names else None
    return with_images(messages, listed, folder_of(file))


def prompt_column(row: Row, columns: Columns) -> str | None:
    return named(row, columns.prompt, "prompt") or first_of(row, PROMPT)


def answer_column(row: Row, columns: Columns, has_reply: bool = False) -> str | None:
    return named(row, columns.answer, "answer") or first_of(row, ANSWER if has_reply else (*ANSWER, *RESPONSE))


def answer_of(row: Row, columns: Columns, reply: str | None = None) -> Any:
    name = answer_column(row, columns, reply is not None)
    return _gold(column(row, name) if name else reply)


def response_of(row: Row, data: DataConfig) -> str:
    """What a model should write for this row. A bare gold answer is not that, but a worked solution is."""
    columns = data.columns
    if named(row, columns.response, "response"):
        response = value_of(row, columns.response)
    else:
        answers = (str(column(row, name)) for name in ANSWER)
        worked = (text for text in answers if "####" in text or "\\boxed" in text)
        found = (_conversation(row, data)[1], value_of(row, first_of(row, RESPONSE)), *worked)
        response = next((text for text in found if text is not None), None)
    text = "" if response is None else as_text(as_messages(response)[-1]["content"])
    if not text.strip():
        raise InputError(
            "algorithm.on_policy is below 1, so some steps train on the data's own responses, but this row has none. "
            f"End its messages with one, call a column {', '.join(RESPONSE[:3])}, or set data.columns.response."
        )
    return text


def teacher_messages(row: Row, messages: list[Message], file: str = "") -> list[Message] | None:
    """A row's `teacher_prompt` is all that the teacher reads or, as text, replaces the last user message's text."""
    if not (prompt := column(row, "teacher_prompt")):
        return None
    if isinstance(prompt, list):
        return illustrated(as_messages(prompt), row, file)
    last = max(at for at, message in enumerate(messages) if message["role"] == "user")
    own = {**messages[last], "content": as_text(prompt)}
    if isinstance(parts := messages[last]["content"], list):
        (own,) = with_images([own], [part for part in parts if "image_url" in part], folder_of(file))
    return [*messages[:last], own, *messages[last + 1 :]]


def template_arguments(row: Row) -> tuple[list[Any], dict[str, Any]]:
    """A row's own tools, and its other arguments for the chat template."""
    tools, options = (_parsed(column(row, name)) for name in ("tools", "chat_template_kwargs"))
    if not isinstance(options or {}, dict):
        raise InputError("this row's chat_template_kwargs is not an object.")
    schemas = [tool for tool in map(_parsed, tools if isinstance(tools, list) else ()) if isinstance(tool, dict)]
    return (
        [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas],
        {key: value for key, value in (options or {}).items() if value is not None},
    )


def _conversation(row: Row, data: DataConfig) -> tuple[list[Message], str | None]:
    """The messages before the reply, and the reply, which is the worked answer and must not leak into the prompt."""
    messages, replies = messages_of(row, data), []
    while messages and messages[-1]["role"] == "assistant" and not data.prefill:
        replies.append(as_text(messages.pop()["content"]))
    return messages, "".join(reversed(replies)) if replies else None


def messages_of(row: Row, data: DataConfig) -> list[Message]:
    """All that its history and its prompt's column hold."""
    name = prompt_column(row, data.columns)
    if (prompt := value_of(row, name)) is None:
        if empty := data.columns.prompt or first_of(dict.fromkeys(row, "?"), PROMPT):
            raise InputError(f"this row's prompt is empty: it has nothing in `{empty}`.")
        raise InputError(
            f"this row has no prompt. Its columns are: {', '.join(row) or 'none'}. "
            "Call one of them prompt, question or messages, or name it in data.columns.prompt."
        )
    if name == "instruction" and (more := column(row, "input")) not in (None, ""):
        prompt = f"{as_text(prompt)}\n{as_text(more)}"
    else:
        prompt = unquoted(prompt)
    history = _parsed(column(row, "history"))
    return [*(as_messages(history) if history and isinstance(history, list) else ()), *as_messages(prompt)]


def unquoted(value: Any) -> Any:
    """Messages that were stored as JSON text."""
    is_json = isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content)"', value)
    return _parsed(value) if is_json else value


def first_of(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if column(row, name) not in (None, "")), None)


def named(row: Row, name: str | None, what: str) -> str | None:
    if name is not None and column(row, name) is None and column(dict.fromkeys(row, True), name) is None:
        raise InputError(f"data.columns.{what} is `{name}`, but this row's columns are: {', '.join(row)}.")
    return name


def value_of(row: Row, name: str | None) -> Any:
    return None if name is None else column(row, name)


def _parsed(value: Any) -> Any:
    """JSON that was stored as text."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _gold(answer: Any) -> Any:
    """Numbers become text, and a worked solution becomes its last `<answer>`, what follows `####`, or its last box."""
    if isinstance(answer, list) and answer and column(answer[-1], "role") == "assistant":
        answer = column(answer[-1], "content")
    if isinstance(answer, list):
        return [_gold(one) if isinstance(one, float | Decimal) else one for one in answer]
    if isinstance(answer, float) and answer % 1 and float(np.float32(f"{answer:.6g}")) == answer:
        answer = Decimal(f"{answer:.6g}")  # A column of float32 holds 0.1 as 0.10000000149011612.
    if isinstance(answer, float | Decimal):
        return format(Decimal(str(answer or 0).removesuffix(".0")), "f")
    if isinstance(answer, int):
        return json.dumps(answer)
    if not isinstance(answer, str):
        return answer
    answer = untagged(answer).strip()
    if final := re.search(r"(?:(?<!#)####(?!#)|\nA:(?= *-?\d))([^\n#]+)$", answer):
        answer = final[1].strip()
        answer = answer.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer) else answer
    return (last_box(answer) or answer).strip() or None
