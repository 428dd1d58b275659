"""Tools for a model whose chat template knows of none: they are spelt out in its messages, in Hermes's format."""

import json
from collections.abc import Sequence

from treadle.chat.replies import Tools
from treadle.records import Message

_INSTRUCTION = (
    "You can call these tools:\n{}\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>.'
)


def spelt_out(messages: Sequence[Message], tools: Tools) -> list[Message]:
    plain = [_plain(message) for message in messages]
    if not tools:
        return plain
    instruction = _INSTRUCTION.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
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
