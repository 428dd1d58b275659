"""Where a row keeps its prompt and its gold answer."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.config.schema import Columns
from treadle.errors import InputError
from treadle.records import Message

# The first that a row has wins.
PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "query")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "solution", "label")
RESPONSE_COLUMNS = ("response", "output", "completion")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


def understand(row: Mapping[str, Any], columns: Columns, system: str | None) -> tuple[list[Message], Any]:
    """A row's messages, which end before the reply, and its gold answer or None."""
    for name in _MEDIA_COLUMNS:
        if row.get(name):
            raise InputError(f"this row has `{name}`, but Treadle trains on text alone.")
    prompt = _pick(row, columns.prompt, PROMPT_COLUMNS, "prompt")
    if prompt is None:
        raise InputError(
            f"this row has no prompt. Its columns are: {', '.join(row) or 'none'}. "
            f"Call one of them {', '.join(PROMPT_COLUMNS)}, or name it in data.columns.prompt."
        )
    messages = _messages(prompt)
    answer = _pick(row, columns.answer, ANSWER_COLUMNS, "answer")
    if messages[-1]["role"] == "assistant":  # The worked answer, which must not leak into the prompt.
        reply = messages.pop()["content"]
        answer = reply if answer is None else answer
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise InputError("this row's prompt is empty: it needs a user message with some text.")
    system = row["system"] if isinstance(row.get("system"), str) and row["system"] else system
    if system is not None and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    return messages, _gold(answer)


def has_prompt(row: Mapping[str, Any], columns: Columns) -> bool:
    return _pick(row, columns.prompt, PROMPT_COLUMNS, "prompt") is not None


def answer_of(row: Mapping[str, Any], columns: Columns) -> Any:
    return _gold(_pick(row, columns.answer, ANSWER_COLUMNS, "answer"))


def response_of(row: Mapping[str, Any], columns: Columns) -> str:
    """What a model should write for this row. A bare gold answer is not that, but a worked solution is."""
    response = _pick(row, columns.response, RESPONSE_COLUMNS, "response")
    last = _messages(_pick(row, columns.prompt, PROMPT_COLUMNS, "prompt"))[-1]
    if last["role"] == "assistant" and not columns.response:
        response = last["content"]
    if response is None and not columns.response:
        texts = (str(_column(row, name)) for name in ("solution", "answer"))
        response = next((text for text in texts if "####" in text or "\\boxed" in text), None)
    if response is None or not (text := _messages(response)[-1]["content"]).strip():
        raise InputError(
            "algorithm.on_policy is below 1, so some steps train on the data's own responses, but this row has none. "
            f"End its messages with one, call a column {', '.join(RESPONSE_COLUMNS)}, or set data.columns.response."
        )
    return text


def teacher_messages(row: Mapping[str, Any], messages: list[Message]) -> list[Message] | None:
    """A row's `teacher_prompt` is all that the teacher reads or, as text, replaces the last user message."""
    if not (prompt := _column(row, "teacher_prompt")) or prompt != prompt:
        return None
    if isinstance(prompt, list):
        return _messages(prompt)
    last = max(at for at, message in enumerate(messages) if message["role"] == "user")
    return [*messages[:last], {**messages[last], "content": _text(prompt)}, *messages[last + 1 :]]


def _pick(row: Mapping[str, Any], named: str | None, usual: Sequence[str], what: str) -> Any:
    if named is None:
        return next((value for name in usual if (value := _column(row, name)) is not None), None)
    if (value := _column(row, named)) is None and named not in row:
        raise InputError(f"data.columns.{what} is `{named}`, but this row's columns are: {', '.join(row)}.")
    return value


def _column(row: Any, name: str) -> Any:
    """A column's value, in any letter case. A dotted name reaches into an object."""
    if not isinstance(row, Mapping):
        return None
    if name in row:
        return row[name]
    for key, value in row.items():
        if key.strip().lower() == name.lower():
            return value
    outer, dot, inner = name.partition(".")
    return _column(_column(row, outer), inner) if dot else None


def _messages(prompt: Any) -> list[Message]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": _text(prompt)}]
    if not prompt:
        raise InputError("this row's list of messages is empty.")
    messages = []
    for number, message in enumerate(prompt, 1):
        role = str(_column(message, "role")).strip().lower()
        if role not in _ROLES:
            raise InputError(f"message {number} needs a `content` and a `role` that is one of: {', '.join(_ROLES)}.")
        content = _column(message, "content")
        if content is None and not message.get("tool_calls"):
            raise InputError(f"message {number} has no `content`.")
        messages.append({**message, "role": role, "content": "" if content is None else _text(content)})
    return messages


def _text(content: Any) -> str:
    if isinstance(content, str | int | float):
        return str(content)
    if isinstance(content, list) and all(isinstance(_column(part, "text"), str) for part in content):
        return "".join(_column(part, "text") for part in content)
    raise InputError(f"this row's prompt holds {json.dumps(content)[:60]}, but Treadle trains on text alone.")


def _gold(answer: Any) -> Any:
    """Numbers become text, and a worked solution in GSM8K's style becomes what follows its `####`."""
    if isinstance(answer, float) and answer != answer:  # pandas writes an empty cell as NaN.
        return None
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    if isinstance(answer, int | float):
        return json.dumps(answer)
    if not isinstance(answer, str):
        return answer
    if final := re.search(r"(?<!#)####(?!#)([^\n#]+)$", answer.strip()):
        answer = final[1].strip()
        answer = answer.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer) else answer
    return answer.strip() or None
