"""Turns what a caller gives into token ids that the model can take."""

import operator
from collections.abc import Iterable, Sequence

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.conversation.chat import chat_template_of
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.weights.sources import TokenizerSource

Prompt = str | Sequence[int]


def prompt_tokens(prompt: Prompt, chat: bool, artifact: Artifact, tokenizers: TokenizerSource) -> list[int]:
    if isinstance(prompt, str):
        tokens = _encoded(prompt, chat, tokenizers.require()) if prompt else []
    elif chat:
        raise InputError("The chat template needs the prompt as text, not as token ids.")
    elif isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise InputError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
    else:
        tokens = list(prompt)
    return checked_prompt(tokens, artifact)


def _encoded(text: str, chat: bool, tokenizer: Tokenizer) -> list[int]:
    if not chat:
        return tokenizer.encode(text)
    template = chat_template_of(tokenizer)
    return template.encode(template.render([{"role": "user", "content": text}]))


def checked_prompt(tokens: Sequence[int], artifact: Artifact) -> list[int]:
    """A prompt must leave room for at least one new token."""
    if not tokens:
        raise InputError("The prompt is empty. Give some text or at least one token id.")
    if len(tokens) >= artifact.max_context:
        raise InputError(
            f"The prompt has {len(tokens):,} tokens, and the artifact's context of {artifact.max_context:,} must also "
            "hold a new one. Shorten the prompt, or build with a larger batch.max_context."
        )
    return checked_tokens(tokens, artifact.graph.vocabulary)


def checked_tokens(tokens: Iterable[int], vocabulary: int) -> list[int]:
    given = list(tokens)
    try:
        checked = list(map(operator.index, given))
    except TypeError:
        odd = next(token for token in given if not _is_whole(token))
        raise InputError(f"A token id must be a whole number, not {odd!r}.") from None
    if checked and not 0 <= min(checked) <= max(checked) < vocabulary:
        outside = next(token for token in checked if not 0 <= token < vocabulary)
        raise InputError(f"The token id {outside} is outside the model's vocabulary, 0 to {vocabulary - 1}.")
    return checked


def _is_whole(token: int) -> bool:
    try:
        operator.index(token)
    except TypeError:
        return False
    return True


def new_token_limit(max_tokens: int, prompt_length: int, max_context: int) -> int:
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise InputError(f"The number of new tokens must be a whole number, 1 or more, not {max_tokens!r}.")
    return min(max_tokens, max_context - prompt_length)
