"""A written conversation as the turns that a model would have sampled, with no need for markers in its template.

Each assistant message is read after the very prompt that would have asked for it. So a template may rewrite the
history, as those do that drop earlier reasoning. Where it does not, packing computes the conversation once.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.chat.messages import Tools
from treadle.chat.tokenizer import PROBE, ChatTokenizer
from treadle.records import Ids, Message, Turn, shared_length

log = logging.getLogger(__name__)


class TurnWriter:
    """For the conversations of one row."""

    def __init__(self, codec: ChatTokenizer, stop_ids: frozenset[int], tools: Tools, arguments: Mapping[str, Any]):
        self._codec, self._stop_ids, self._tools, self._arguments = codec, stop_ids, tools, arguments
        self._images = codec.new_images()

    def turn(self, history: Sequence[Message], reply: Message) -> Turn:
        asked, whole = self._text(history, closed=False), self._text([*history, reply], closed=True)
        text = whole[len(asked) :] if whole.startswith(asked) else self._reply_text(history, reply, asked, whole)
        ids = self._ended(self._codec.continuation(text, self._images))
        return Turn(self._codec.opening(asked, self._images), ids, (), (), "stop")

    def transcript(self, messages: Sequence[Message]) -> Ids:
        """The whole conversation, as a reward model reads it."""
        return self._codec.opening(self._text(messages, closed=True), self._images)

    def _text(self, messages: Sequence[Message], closed: bool) -> str:
        return self._codec.render(messages, self._tools, self._arguments, images=self._images, closed=closed)

    def _reply_text(self, history: Sequence[Message], reply: Message, asked: str, whole: str) -> str:
        """For a template that asks for a turn in other words than it records one. The reply starts where two differ."""
        other = self._text([*history, {"role": "assistant", "content": PROBE}], closed=True)
        header = whole[: shared_length(whole, other)]
        text = whole[len(header if asked.endswith(" ") else header.rstrip(" ")) :]
        if not asked.rstrip().endswith("<think>"):
            return text
        written = reply["content"].rpartition("</think>")[0] if isinstance(reply["content"], str) else ""
        reasoning = (reply.get("reasoning_content") or written).strip().removeprefix("<think>").strip()
        return f"{self._codec.as_text(reasoning)}\n</think>\n\n{text.rpartition('</think>')[2].lstrip()}".lstrip("\n")

    def _ended(self, ids: Ids) -> Ids:
        """Up to the token that ends the turn. What the template writes after that is never sampled."""
        if stops := [at for at, token in enumerate(ids) if token in self._stop_ids]:
            return ids[: stops[0] + 1]
        last = next((at for at in reversed(range(len(ids))) if self._codec.verbatim(ids[at : at + 1]).strip()), None)
        if last is None or not self._codec.is_control(ids[last]):
            return ids + self._codec.response("", self._stop_ids)
        log.warning(
            f"The chat template ends a turn with {self._codec.verbatim([ids[last]])}, at which this model does not "
            f"stop. To sample from the trained model, add {ids[last]} to sampling.stop_ids or to its eos_token_id."
        )
        return ids[: last + 1]
