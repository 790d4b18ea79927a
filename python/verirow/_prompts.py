"""Reads the arguments that hold one item or a list, and turns a prompt into a body's fields."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from numbers import Integral
from typing import Any, TypeVar

from ._bodies import BYTES, Body
from ._images import content_parts, with_image_urls
from .errors import _invalid

Item = TypeVar("Item")

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping) and "role" in value[0]


def as_prompts(prompts: Any, name: str = "prompts") -> tuple[list[Any], bool]:
    """Returns the prompts as a list, and whether the argument was a single one."""
    if isinstance(prompts, str | Mapping):
        return [prompts], True
    # Bytes would pass for a list of token ids.
    if not isinstance(prompts, Iterable) or isinstance(prompts, BYTES):
        raise _invalid(name, f"must be a prompt or a list of prompts; got {type(prompts).__name__}")
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if is_conversation(items) or (items and isinstance(items[0], Integral)):
        if isinstance(prompts, AbstractSet):
            raise _invalid(name, "can't be a set of token ids, which has no order")
        return [items], True
    return items, False


def for_each(value: Item | Sequence[Item], count: int, name: str) -> Sequence[Item]:
    """Repeats a single value for each prompt, or checks the length of a list."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise _invalid(name, f"must have one item for each of the {count} prompts; got {len(value)}")
    return value


def text_of(prompt: Any) -> str | None:
    if isinstance(prompt, Mapping):
        return prompt.get("prompt")
    return prompt if isinstance(prompt, str) else None


def prompt_fields(prompt: Any, field: str, *, allows_chat: bool) -> Body:
    """Returns the fields for one prompt, whose text or ids go in `field`.

    A route that allows a chat takes images only in a chat.
    """
    if isinstance(prompt, str):
        return {field: prompt}
    if is_conversation(prompt):
        if not allows_chat:
            raise _invalid("prompts", "has chat messages, which go to `chat`")
        return {"messages": with_image_urls(prompt)}
    if not isinstance(prompt, Mapping):
        return {field: _token_ids(prompt)}

    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            raise _invalid(key, f"is not supported in a prompt, which may have {', '.join(_PROMPT_KEYS)}")
    if prompt.get("prompt_token_ids") is not None:
        fields: Body = {field: _token_ids(prompt["prompt_token_ids"])}
    elif isinstance(prompt.get("prompt"), str):
        fields = {field: prompt["prompt"]}
    else:
        raise _invalid("prompts", "has a dict with neither a text in `prompt` nor `prompt_token_ids`")
    if parts := content_parts(prompt.get("multi_modal_data")):
        if allows_chat:
            raise _invalid("multi_modal_data", "is only for `generate`. Give this method a chat with the images")
        fields["content_parts"] = parts
    if prompt.get("cache_salt") is not None:
        fields["cache_salt"] = prompt["cache_salt"]
    return fields


def _token_ids(value: Any) -> Any:
    ids = value.tolist() if hasattr(value, "tolist") and not isinstance(value, BYTES) else value
    # A route would read a list of texts or of lists as several prompts. It checks the ids themselves.
    if not isinstance(ids, list | tuple | range) or (ids and not isinstance(ids[0], Integral)):
        raise _invalid("prompts", "must have texts or flat lists of token ids")
    return ids
