"""The real gateway in front of an engine that says what it is told to, one byte a token."""

import asyncio
import socket
from contextlib import ExitStack, closing

import openai

from tests import tiny
from treadle.chat.conversation import Conversation, Session
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.config.rollout import EpisodeConfig, SamplingConfig
from treadle.engines.sample import Sample
from treadle.gateway.app import Gateway, Routes
from treadle.gateway.completions import Completions
from treadle.records import Request, Service
from treadle.system.threads import Background

CONTEXT = 4000
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}},
    },
}


class Scripted(ExitStack):
    def __init__(self, tokenizer=None, key="", max_requests=100, context=CONTEXT, codec=None, **data):
        super().__init__()
        self.codec = codec or ChatTokenizer(tokenizer or tiny.make_tokenizer(), DataConfig(train="unread", **data))
        self.stop_ids, self.ids, self.open, self.stalled = frozenset({self.codec.tokenizer.eos_token_id}), (), 0, False
        completions = Completions(self, self.codec, SamplingConfig(), self.stop_ids, tiny.VOCABULARY, context)
        self.routes = Routes(
            completions, "tiny", key, max_requests, lambda: [Service("rollout-0", "local", "up", 3, 0)]
        )
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self.enter_context(closing(Gateway(self.routes, listener, self.url, self.enter_context(closing(Background())))))

    def client(self, key="any"):
        http = openai.DefaultHttpxClient(trust_env=False)
        return self.enter_context(
            openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=20, http_client=http)
        )

    def episode(self, name="one", **limits):
        template = Request(name, (), 0, 200, stop_ids=self.stop_ids)
        session = self.routes.sessions[f"episode-{name}"] = Session(
            Conversation(self.codec, CONTEXT), template, EpisodeConfig(**limits)
        )
        return session, self.client(f"episode-{name}")

    def say(self, text):
        """Letter by letter, which for a word that has a token of its own is not how it would be tokenised."""
        self.ids = (*(token for letter in text for token in self.codec.continuation(letter)), *self.stop_ids)

    def say_tokens(self, text):
        self.ids = (*self.codec.continuation(text), *self.stop_ids)

    async def generate(self, request):
        self.context = request.context
        self.open += 1
        try:
            while self.stalled:
                await asyncio.sleep(0.01)
        finally:
            self.open -= 1
        sample = Sample(request)
        while True:
            if reason := sample.add(self.ids[len(sample.ids)], -0.5, 0, self.codec.verbatim):
                return sample.turn(reason)
