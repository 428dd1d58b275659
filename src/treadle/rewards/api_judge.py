"""A judge behind an OpenAI-compatible API. The `openai` client does the retrying, so it is as that API asks."""

import asyncio
import importlib.util
import json
import os
import re
from typing import Any

from treadle.config.learned import JudgeConfig
from treadle.errors import InputError
from treadle.rewards.judge import CUT_OFF, JudgeReply, Question, Submission, Verdict, questions, verdicts_of
from treadle.system.threads import Background

RETRIES = 1000  # The deadline ends them first.


class ApiJudge:
    """It has an event loop of its own, since its connections outlive the loops that call it."""

    def __init__(self, config: JudgeConfig, timeout: float) -> None:
        if importlib.util.find_spec("openai") is None:
            raise InputError("a judge at a `url` needs openai. Install Treadle with its `judge` extra.")
        import openai

        self._config, self._timeout, self._key = config, timeout, _key(config)
        # Left to itself, the client would send this server whatever is in OPENAI_API_KEY and the like.
        unwanted = ["OpenAI-Organization", "OpenAI-Project", *([] if self._key else ["Authorization"])]
        self._headers: dict[str, Any] = dict.fromkeys(unwanted, openai.omit)
        http = openai.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks={"response": [self._note_status]})
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=timeout, max_retries=RETRIES, http_client=http
        )
        self._last_status: int | None = None
        self._room = asyncio.Semaphore(config.concurrency)
        self._background = Background()

    async def grade(self, submission: Submission) -> list[Verdict]:
        return await asyncio.wrap_future(self._background.start(self._grade(submission)))

    def close(self) -> None:
        self._background.cancel_all()
        self._background.run(self._client.close())
        self._background.close()

    async def _grade(self, submission: Submission) -> list[Verdict]:
        asked = questions(self._config, submission)
        return verdicts_of(asked, await asyncio.gather(*map(self._ask, asked)))

    async def _ask(self, question: Question) -> JudgeReply:
        import openai

        config = self._config
        body = {"model": config.model, "temperature": 0, "max_completion_tokens": config.max_tokens, **config.request}
        body = {name: value for name, value in body.items() if value is not None} | {"messages": question.messages}
        try:
            async with self._room, asyncio.timeout(self._timeout):
                text = await self._client.post(
                    "/chat/completions", cast_to=str, body=body, options={"headers": self._headers}
                )
        except TimeoutError:
            last = f"Its last status was {self._last_status}." if self._last_status else "It has never answered."
            return JudgeReply(failure=f"{config.url} gave no verdict within {self._timeout:g} seconds. {last}")
        except openai.OpenAIError as error:
            return JudgeReply(failure=f"{config.url} failed: {self._hidden(str(error))[:1000]}")
        return _reply_in(self._hidden(text))

    async def _note_status(self, response: Any) -> None:
        self._last_status = response.status_code

    def _hidden(self, text: str) -> str:
        """Failures are stored, and some servers repeat the key that they refuse."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _key(config: JudgeConfig) -> str:
    key = os.environ.get(config.key_env, "").strip()
    if not key and "key_env" in config.changed():
        raise InputError("args.key_env should name the environment variable that holds the key, and none is so named.")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{config.key_env} has a space, or a character that is not ASCII.")
    return key


def _reply_in(text: str) -> JudgeReply:
    try:
        choice = json.loads(text)["choices"][0]
        if choice.get("finish_reason") == "length":
            return CUT_OFF
        said, thinking, _ = choice["message"]["content"].rpartition("</think>")[2].partition("<think>")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return JudgeReply(failure=f"The judge's answer is not a chat completion with text: {text[:500]!r}")
    return JudgeReply("" if thinking else said)
