"""Constrained decoding: which ids a sample's `Grammar` allows next, from llguidance.

Each mask travels with the turn, so the trainer's distribution is the one that was sampled, and it needs no grammar.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.chat.grammar import tokens_of
from treadle.records import Request

log = logging.getLogger(__name__)


class Constraint:
    def __init__(self, request: Request, tokenizer: Any, vocabulary: int) -> None:
        assert request.grammar
        tokens = tokens_of(tokenizer, vocabulary)
        self._grammar, self._tokens, self._vocabulary = request.grammar, tokens, vocabulary
        self._stop_ids = [token for token in request.stop_ids if token < vocabulary] or [tokens.eos_token]
        self.masks = list(request.begun.allowed) if request.begun else []  # For each id, as in `Turn.allowed`.
        self._known: dict[bytes, bytes] = {}  # Most masks recur, and are then held and sent once.
        self._read = 0
        self._text = b""  # Since the last change of state.
        self._reasoning = bool(self._grammar.after)
        self._matcher: Any = None
        self._in_call = False
        if not self._reasoning:
            self._follow(self._grammar.start, in_call=not self._grammar.ends)

    def allowed(self, ids: Sequence[int]) -> bytes | None:
        """For the token after these, which go on from those of the last call."""
        for token in ids[self._read :]:
            self._take(token)
        self._read = len(ids)
        if len(self.masks) == len(ids):
            mask = self._mask()
            self.masks.append(mask and self._known.setdefault(mask, mask))
        return self.masks[len(ids)]

    def _take(self, token: int) -> None:
        grammar = self._grammar
        if token in self._stop_ids:  # A runner that is a pass ahead asks once more.
            self._matcher, self._in_call = None, False
        self._text += self._tokens.decode_bytes([token]).removeprefix(b"\xff")  # That marks a control token.
        if self._matcher:
            self._matcher.consume_token(token)
        if self._reasoning:
            _, found, rest = self._text.partition(grammar.after.encode())
            if found:
                self._reasoning = False
                self._follow(grammar.start, in_call=False, written=rest)
        elif self._in_call:
            if self._matcher.is_accepting():
                self._follow(None, in_call=False)
        elif grammar.trigger:
            before, found, rest = self._text.partition(grammar.trigger.encode())
            if found and not (self._matcher and before.strip()):  # Inside JSON it is only text.
                self._follow(grammar.call, in_call=True, written=rest)

    def _follow(self, lark: str | None, in_call: bool, written: bytes = b"") -> None:
        """`written` is the part of the last token that came after what began this."""
        from llguidance import LLMatcher

        self._matcher, self._in_call, self._text = None, False, b""
        if lark:
            matcher = LLMatcher(self._tokens, lark, log_level=0)
            if not written or matcher.consume_tokens(self._tokens.greedy_tokenize(written.decode(errors="ignore"))):
                self._matcher, self._in_call = matcher, in_call

    def _mask(self) -> bytes | None:
        if self._matcher is None:
            return None
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        bits = bits[: self._vocabulary]
        if self._matcher.is_error():
            problem = self._matcher.get_error().splitlines()[0]
            log.warning(f"A reply was ended early, since its schema could not be followed: {problem}")
            bits[:] = 0
        bits[self._tokens.eos_token] = bits[self._stop_ids] = 0
        bits[self._stop_ids] = self._matcher.is_accepting() or not bits.any()
        return np.packbits(bits, bitorder="little").tobytes()
