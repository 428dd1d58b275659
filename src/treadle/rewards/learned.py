"""The driver's side of the rewards whose model the run loads: it writes what the model reads, and splits the work."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from treadle.chat.messages import Tools, text_of
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.learned import JudgeConfig, LearnedRewardConfig
from treadle.errors import InputError, suggest
from treadle.images import has_images
from treadle.records import Ids, Message, Prompt, Request, Turn
from treadle.rewards.judge import CUT_OFF, JudgeReply, Question, Submission, Verdict, column, questions, verdicts_of
from treadle.runtime.waiting import wait
from treadle.runtime.workers import WorkerGroup

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class ClassifierWorker(Protocol):
    def logits(self, sequences: Sequence[Ids]) -> list[float]: ...


class JudgeWorker(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Turn]: ...


def conversation(messages: Sequence[Message], reply: str) -> list[Message]:
    """As text, with the policy's reply as the last message, of which a prefill is the start."""
    earlier = [message | {"content": text_of(message["content"])} for message in messages]
    prefill = earlier.pop()["content"] if earlier and earlier[-1]["role"] == "assistant" else ""
    return [*earlier, {"role": "assistant", "content": prefill + reply}]


def check_rows(label: str, config: LearnedRewardConfig, prompts: Sequence[Prompt]) -> None:
    file = prompts[0].file
    for name in config.columns if isinstance(config, JudgeConfig) else ():
        if all(column(prompt, name) is None for prompt in prompts):
            known = {key for prompt in prompts for key in prompt.row}
            raise InputError(
                f"{file}: the reward `{label}` is shown `{name}`, which no row has. {suggest(name, known)}"
            )
    if any(has_images(prompt.ids) for prompt in prompts):
        log.warning(f"{file}: the reward `{label}` reads only text, with <image> in place of each image.")


@dataclass(frozen=True)
class LocalReward(ABC):
    role: str  # That holds its model.
    codec: ChatTokenizer  # Of that model.
    context: int  # The most tokens that it can take.

    @abstractmethod
    def grade(self, submissions: Sequence[Submission], replicas: WorkerGroup[Any]) -> list[list[Verdict]]:
        """A verdict for each conversation of each. Every replica is called once."""


@dataclass(frozen=True)
class ClassifierReward(LocalReward):
    template_arguments: Callable[[dict[str, Any]], tuple[Tools, Mapping[str, Any]]]  # Those of a row.

    def grade(self, submissions: Sequence[Submission], replicas: WorkerGroup[Any]) -> list[list[Verdict]]:
        written = [[self._ids(it.prompt, messages) for messages in it.conversations] for it in submissions]
        sequences = list(dict.fromkeys(ids for some in written for ids in some if not isinstance(ids, str)))
        logits = dict(zip(sequences, _split(replicas, ClassifierWorker.logits, sequences), strict=True))
        return [[ids if isinstance(ids, str) else _finite(logits[ids]) for ids in some] for some in written]

    def _ids(self, prompt: Prompt, messages: Sequence[Message]) -> Ids | str:
        """Or why there are none. It is never cut, which would grade another reply."""
        try:
            text = self.codec.render(messages, *self.template_arguments(dict(prompt.row)), closed=True)
        except InputError as error:
            return f"For the reward model, {error}"
        ids = self.codec.opening(text)
        if len(ids) > self.context:
            return f"The conversation has {len(ids)} tokens, and the reward model's context is {self.context}."
        return ids or "The conversation has no tokens."


def _finite(logit: float) -> Verdict:
    return logit if math.isfinite(logit) else f"The reward model's logit is {logit}."


@dataclass(frozen=True)
class LocalJudge(LocalReward):
    config: JudgeConfig
    stop_ids: frozenset[int]

    def grade(self, submissions: Sequence[Submission], replicas: WorkerGroup[Any]) -> list[list[Verdict]]:
        asked = [questions(self.config, submission) for submission in submissions]
        contexts = {question.text: self._ids(question) for some in asked for question in some}
        limit, room = self.config.max_tokens, self.context - self.config.max_tokens
        requests = {
            text: Request(str(number), ids, 0, limit, temperature=0, stop_ids=self.stop_ids)
            for number, (text, ids) in enumerate(contexts.items())
            if len(ids) <= room
        }
        turns = dict(zip(requests, _split(replicas, JudgeWorker.generate, list(requests.values())), strict=True))

        def reply(text: str) -> JudgeReply:
            if text in turns:
                return self._reply(turns[text])
            return JudgeReply(
                failure=f"The judge's prompt has {len(contexts[text])} tokens, and there is room for {room}: "
                "the least of its context and args.cache_tokens, less args.max_tokens."
            )

        return [verdicts_of(some, [reply(question.text) for question in some]) for some in asked]

    def _ids(self, question: Question) -> Ids:
        return self.codec.opening(self.codec.render(question.messages))

    def _reply(self, turn: Turn) -> JudgeReply:
        if turn.finish_reason != "stop":
            return CUT_OFF
        return JudgeReply(self.codec.completion(turn, self.codec.verbatim(turn.context)).reply)


def _split(
    replicas: WorkerGroup[Any], method: Callable[[Any, Sequence[Item]], list[Answer]], items: Sequence[Item]
) -> list[Answer]:
    """Each replica gets a run of them, so that a prompt's episodes mostly stay together."""
    size = -(-len(items) // replicas.size)
    parts = [items[rank * size : (rank + 1) * size] for rank in range(replicas.size)]
    calls = [replicas.send_to(rank, method, part) for rank, part in enumerate(parts) if part]
    return [answer for answers in wait(calls, "grading") for answer in answers]
