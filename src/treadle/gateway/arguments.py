"""The arguments that a request gives the chat template: its own, and those that stand for its reasoning effort."""

import contextlib
import inspect
import json
import re
from collections.abc import Collection
from typing import Any, get_args

from treadle.chat.tokenizer import ChatTokenizer
from treadle.errors import InputError
from treadle.gateway.request import CompletionRequest, Effort

MAX_CHARACTERS = 16_384  # A template may write an argument once for each message.
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_REASONING = {"enable_thinking", "reasoning_effort"}


class TemplateArguments:
    def __init__(self, codec: ChatTokenizer) -> None:
        self._codec = codec
        self._mentioned = set(re.findall(r"\w+", codec.template))
        tokenizer = codec.tokenizer
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents", "kwargs"}
        self._reserved |= {"messages", "conversations", *tokenizer.special_tokens_map}
        self._efforts: dict[Effort, dict[str, Any]] = {}

    def asked(self, request: CompletionRequest) -> dict[str, Any]:
        """Without those that the template never mentions, which cannot change the prompt."""
        given = request.template_arguments
        if reserved := given.keys() & self._reserved:
            raise InputError(f"chat_template_kwargs.{min(reserved)} is not an argument that a request can set.")
        if len(json.dumps(given, ensure_ascii=False)) > MAX_CHARACTERS:
            raise InputError(f"chat_template_kwargs has more than the limit of {MAX_CHARACTERS:,} characters.")
        if request.effort and request.effort not in self._efforts:
            self._efforts[request.effort] = self._of_effort(request.effort)
        arguments = {**(self._efforts[request.effort] if request.effort else {}), **given}
        return {name: value for name, value in arguments.items() if name in self._mentioned}

    def _of_effort(self, effort: Effort) -> dict[str, Any]:
        """Templates know different levels, and raise on the others. The nearest that this one takes is used."""
        switch = {"enable_thinking": effort != "none"}
        if "reasoning_effort" in self._mentioned:
            # Some print whatever they are given, and their models know only low, medium and high.
            known = [it for it in _EFFORTS if it in _EFFORTS[2:5] or re.search(f"['\"]{it}['\"]", self._codec.template)]
            for level in sorted(known, key=lambda it: abs(_EFFORTS.index(it) - _EFFORTS.index(effort))):
                arguments = switch | {"reasoning_effort": level}
                with contextlib.suppress(InputError):
                    self._codec.render([{"role": "user", "content": "Hi"}], (), arguments)
                    return arguments
        return switch


def overridden(asked: Collection[str], fixed: Collection[str]) -> set[str]:
    """Those that give way to a config's or a row's own. Whoever sets one about reasoning decides all about it."""
    return set(asked) & (set(fixed) | (_REASONING if _REASONING & set(fixed) else set()))
