"""The forms of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    """A prompt of text. Prompts share cached prefixes only if their `cache_salt` is equal.

    `multi_modal_data` is `{"image": image}` or `{"image": [image, ...]}`, and the prompt has the chat template's
    placeholder for each. An image is a PIL image, a file's bytes, or a uint8 array of the shape (height, width, 3).
    """

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt of token ids. Its `prompt` never reaches the model, and is only repeated in the output."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
