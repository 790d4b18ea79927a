"""The forms of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    """A prompt of text. Prompts share cached prefixes only if their `cache_salt` is equal."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt of token ids. Its `prompt` never reaches the model, and is only repeated in the output."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
