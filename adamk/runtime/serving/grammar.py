"""Follows an output through its grammar, with llguidance. Only a server imports it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from time import thread_time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from adamk.errors import InputError

_SPECIAL = b"\xff"
"""llguidance knows a special token by this first byte, which no UTF-8 has."""
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
"""Each optional property of an object takes four items."""
_DEAD_END = "No token can continue the output."
_MOST_CREDIT_S, _CREDIT_S = 1.0, 0.02
"""The processor time that a grammar may take at once, and for each token in the long run. Every request waits for
it."""
_DRAFT_S = 0.01
"""No more rows of a draft get a mask after so long."""
_QUOTED_CHARACTERS = 400


class Vocabulary:
    """A model's tokens as llguidance sees them. Making one takes as long as many steps, so keep it."""

    def __init__(self, pieces: Sequence[bytes | None], encode: Callable[[str], Sequence[int]]) -> None:
        """`pieces` has each token's bytes, or None if it is no text. `encode` spells a text that follows other text."""
        self._encode = encode
        self._single = {piece[0]: token for token, piece in enumerate(pieces) if piece and len(piece) == 1}
        # llguidance reads these three. Its end token lies past the model's, and stands for all of a request's own.
        self.tokens = [piece or b"%b<[%d]>" % (_SPECIAL, token) for token, piece in enumerate([*pieces, None])]
        self.eos_token_id, self.bos_token_id = len(pieces), None
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that a grammar forces. A normalizer or a special token's name must not change it."""
        wanted, tokens = text.encode(), list(self._encode(text))
        if all(token < self.eos_token_id for token in tokens) and b"".join(self.tokens[it] for it in tokens) == wanted:
            return tokens
        return [self._single[byte] for byte in wanted if byte in self._single]

    def matchers(self, grammar: str, end_tokens: Collection[int], count: int = 1) -> list["Matcher"]:
        """Compiles a grammar in Lark or in llguidance's JSON, without the GIL. Each matcher serves one request."""
        size, compiled = self.eos_token_id, LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        ends = frozenset(token for token in end_tokens if 0 <= token < size)
        first = Matcher(compiled, size, ends)
        if not first.masks():
            raise InputError(first.error)
        return [first, *(Matcher(compiled.deep_copy(), size, ends) for _ in range(count - 1))]


class Matcher:
    """Where one output stands in its grammar. Nothing here raises: after a failure, `error` says what it was."""

    def __init__(self, state: LLMatcher, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.end_tokens = end_tokens
        """They are allowed only where the output may end."""
        self.error: str | None = None
        self.is_complete = False
        """Nothing can follow."""
        self._state = state
        self._forced: list[int] | None = None
        self._credit_s = _MOST_CREDIT_S

    def advance(self, token: int) -> None:
        self._forced, self._credit_s = None, min(self._credit_s + _CREDIT_S, _MOST_CREDIT_S)
        with self._timed():
            if token in self.end_tokens:
                self.is_complete = self._state.is_accepting()
                if not self.is_complete:
                    self._fail(_DEAD_END)
            elif self._state.consume_token(token):
                self.is_complete = self._state.is_stopped() and self._state.is_accepting()
            else:
                self._fail(self._state.get_error())

    def forced(self) -> Sequence[int]:
        """The next tokens, as far as there is no choice."""
        if self._forced is None:
            with self._timed():
                self._forced = self._state.compute_ff_tokens()
        return self._forced

    def masks(self, draft: Sequence[int] = ()) -> list[bytearray]:
        """The tokens that may come next, and after each of the draft's as far as that can be followed.

        A mask has a bit for each token, from the lowest of its first byte. After a failure there is none.
        """
        with self._timed():
            if (mask := self._mask(self._state)) is None:
                self._fail(self._state.get_error() or _DEAD_END)
        if mask is None or self.error:
            return []
        masks, ahead, deadline = [mask], None, thread_time() + _DRAFT_S
        for token in draft:
            if token < 0 or token in self.end_tokens or not _has(masks[-1], token) or thread_time() > deadline:
                break
            # A copy, since not every grammar can go back, and a failure on a wrong guess must harm nothing.
            ahead = ahead or self._state.deep_copy()
            if not ahead.consume_token(token) or (mask := self._mask(ahead)) is None:
                break
            masks.append(mask)
        return masks

    def _mask(self, state: LLMatcher) -> bytearray | None:
        mask = bytearray(state.compute_bitmask())
        if state.is_error():
            return None
        may_end = _has(mask, self.vocabulary) and state.is_accepting()
        _put(mask, self.vocabulary, False)
        for token in self.end_tokens:
            _put(mask, token, may_end)
        del mask[-(-self.vocabulary // 8) :]
        return None if mask == bytes(len(mask)) else mask

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = thread_time()
        yield
        self._credit_s -= thread_time() - began
        if self._credit_s < 0:
            self._fail(f"It takes more than {_CREDIT_S * 1e3:g} ms a token to follow. Make it simpler.")

    def _fail(self, reason: str) -> None:
        reason = _DEAD_END if reason.startswith("NoExtension") else reason.replace("<non-verbose/>", "")
        self.error = self.error or " ".join(reason.split())[:_QUOTED_CHARACTERS]


def _has(mask: bytearray, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _put(mask: bytearray, token: int, allowed: bool) -> None:
    mask[token >> 3] = mask[token >> 3] & ~(1 << (token & 7)) | allowed << (token & 7)
