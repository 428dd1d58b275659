"""One conversation, as a user of each API's real client would hold it, whole or streamed."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

from treadle.images import data_url

ADD = {"name": "add", "description": "Adds."}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}


@dataclass
class Heard:
    text: str
    reasoning: str = ""
    calls: list = field(default_factory=list)
    cut: bool = False
    tokens: tuple = field(default=(), compare=False)  # Of the prompt, and sampled.


class Talk:
    """What it says is text, or a list of text and the bytes of images."""

    def __init__(self, url, key="any", stream=False, system="Be brief.", tools=True):
        self.stream, self.system, self.tools, self.history, self.open_calls = stream, system, tools, [], []
        self.client = self.connect(url, api_key=key, max_retries=0, timeout=60, _strict_response_validation=True)

    def connect(self, url, **options):
        return openai.OpenAI(base_url=url, http_client=openai.DefaultHttpxClient(trust_env=False), **options)

    def tell(self, said, **options):
        """As the result of each call that is open, or else as the user."""
        content = said if isinstance(said, str) else [self.part(it) for it in said]
        self.history += self.results(content) if self.open_calls else [{"role": "user", "content": content}]
        return self.ask(**options)


class ChatTalk(Talk):
    limit = "max_tokens"

    def connect(self, url, **options):
        return super().connect(url, **options | {"_strict_response_validation": not self.stream})

    def part(self, it):
        image = isinstance(it, bytes)
        return {"type": "image_url", "image_url": {"url": data_url(it)}} if image else {"type": "text", "text": it}

    def results(self, content):
        return [{"role": "tool", "tool_call_id": call.id, "content": content} for call in self.open_calls]

    def forced(self, name):
        return {"type": "function", "function": {"name": name}} if name else "required"

    def ask(self, **options):
        options |= {"model": "any", "messages": [{"role": "system", "content": self.system}, *self.history]}
        if self.tools:
            options["tools"] = [{"type": "function", "function": ADD | {"parameters": PARAMETERS}}]
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(
                stream=True, stream_options={"include_usage": True}, **options
            ):
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        else:
            response = self.client.chat.completions.create(**options)
        (choice,), usage = response.choices, response.usage
        self.history.append(choice.message.model_dump(exclude_none=True))
        self.open_calls = choice.message.tool_calls or []
        return Heard(
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in self.open_calls],
            choice.finish_reason == "length",
            (usage.prompt_tokens, usage.completion_tokens),
        )


class ResponsesTalk(Talk):
    limit = "max_output_tokens"

    def part(self, it):
        image = isinstance(it, bytes)
        return {"type": "input_image", "image_url": data_url(it)} if image else {"type": "input_text", "text": it}

    def results(self, content):
        return [{"type": "function_call_output", "call_id": it.call_id, "output": content} for it in self.open_calls]

    def forced(self, name):
        return {"type": "function", "name": name} if name else "required"

    def prompt(self):
        tools = [ADD | {"type": "function", "parameters": PARAMETERS, "strict": False}] * self.tools
        return {"model": "any", "instructions": self.system, "input": self.history, "tools": tools}

    def count(self):
        return self.client.responses.input_tokens.count(**self.prompt()).input_tokens

    def ask(self, **options):
        if self.stream:
            with self.client.responses.stream(**self.prompt(), **options) as stream:
                events = list(stream)
            response = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == response.output_text
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in response.output]
        else:
            response = self.client.responses.create(**self.prompt(), **options)
        self.history += response.output
        self.open_calls = [item for item in response.output if item.type == "function_call"]
        return Heard(
            response.output_text,
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments)) for call in self.open_calls],
            response.status == "incomplete",
            (response.usage.input_tokens, response.usage.output_tokens),
        )


class MessagesTalk(Talk):
    limit = "max_tokens"

    def connect(self, url, **options):
        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=url.removesuffix("/v1"), http_client=http, **options)

    def part(self, it):
        if isinstance(it, str):
            return {"type": "text", "text": it}
        source = {"type": "base64", "media_type": "image/png", "data": data_url(it).partition(",")[2]}
        return {"type": "image", "source": source}

    def results(self, content):
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": content} for call in self.open_calls]
        return [{"role": "user", "content": blocks}]

    def forced(self, name):
        return {"type": "tool", "name": name} if name else {"type": "any"}

    def prompt(self):
        tools = [ADD | {"input_schema": PARAMETERS}] * self.tools
        return {"model": "any", "system": self.system, "messages": self.history, "tools": tools}

    def count(self):
        return self.client.messages.count_tokens(**self.prompt()).input_tokens

    def ask(self, **options):
        options = self.prompt() | {"max_tokens": 8000} | options
        if self.stream:
            with self.client.messages.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = self.client.messages.create(**options)
        self.history.append({"role": "assistant", "content": message.content})
        self.open_calls = [block for block in message.content if block.type == "tool_use"]
        assert bool(self.open_calls) == (message.stop_reason == "tool_use")
        return Heard(
            "".join(block.text for block in message.content if block.type == "text"),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            [(call.name, call.input) for call in self.open_calls],
            message.stop_reason == "max_tokens",
            (message.usage.input_tokens, message.usage.output_tokens),
        )


TALKS = (ChatTalk, ResponsesTalk, MessagesTalk)
