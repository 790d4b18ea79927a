"""Turns the request that Dynamo's front end has prepared into a `/v1/completions` body."""

import hashlib
from typing import Any

from .._bodies import SEED_LIMIT, Body
from ..errors import _invalid
from ..sampling_params import _REST_OF_CONTEXT

# These options mean the same under the same name. The engine checks their values.
_SAME_NAME = frozenset(
    {
        "allowed_token_ids",
        "frequency_penalty",
        "ignore_eos",
        "logprobs",
        "max_tokens",
        "min_p",
        "min_tokens",
        "n",
        "presence_penalty",
        "repetition_penalty",
        "seed",
        "temperature",
        "top_k",
        "top_p",
    }
)
# The front end makes the text, so it applies these itself.
_TEXT_OPTIONS = frozenset(
    {
        "detokenize",
        "formatted_prompt",
        "include_stop_str_in_output",
        "return_tokens_as_token_ids",
        "skip_special_tokens",
        "stop",
    }
)
_STOP_ID_OPTIONS = ("stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible")
# These parts of a request would change the reply, and we have nothing that they could map to.
_REFUSED_PARTS = ("prompt_embeds", "multi_modal_data", "prefill_result", "bootstrap_info")
# These fields treat the reply's tokens differently from the prompt's.
_NEED_PROMPT_LENGTH = ("frequency_penalty", "presence_penalty", "thinking_token_budget")


def _given(options: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (options or {}).items() if value is not None}


def body_of(request: dict[str, Any], request_id: str) -> Body:
    """A request without a seed gets one from its id, which stays the same when the request migrates."""
    for name in _REFUSED_PARTS:
        if request.get(name):
            raise _invalid(name, "isn't supported by this worker")
    extra = _given(request.get("extra_args"))
    groups = [request.get(name) for name in ("sampling_options", "stop_conditions", "output_options")]
    options = {
        name: value for group in [*groups, extra.get("sampling_options")] for name, value in _given(group).items()
    }

    body: Body = {"prompt": request["token_ids"], "max_tokens": _REST_OF_CONTEXT}
    for name, value in options.items():
        if name in _SAME_NAME:
            body[name] = value
        elif name in _STOP_ID_OPTIONS:
            body["stop_token_ids"] = [*body.get("stop_token_ids", []), *value]
        elif name == "max_thinking_tokens":
            body["thinking_token_budget"] = value
        elif name == "guided_decoding":
            body["structured_outputs"] = _given(value)
        elif name not in _TEXT_OPTIONS and value is not False:
            raise _invalid(name, "isn't supported by this worker")
    if body.get("seed", -1) == -1:
        digest = hashlib.sha256(request_id.encode()).digest()
        body["seed"] = int.from_bytes(digest) % SEED_LIMIT
    if (salt := _given(request.get("routing")).get("cache_salt")) is not None:
        body["cache_salt"] = salt
    return body


def field_that_needs_prompt_length(body: Body) -> str | None:
    """Every other field gives the same bits whether the earlier tokens come as prompt or as `resume_token_ids`."""
    for name in _NEED_PROMPT_LENGTH:
        # A penalty of 0 does nothing, but a budget of 0 does.
        if body.get(name) or (name == "thinking_token_budget" and name in body):
            return name
    return None


def resumed(body: Body, prompt_length: int) -> Body:
    """Undoes a migration, which has appended the reply so far to the prompt, and taken its length from both limits."""
    prompt = body["prompt"][:prompt_length]
    reply = body["prompt"][prompt_length:]
    if not reply:
        return body
    max_tokens = min(body["max_tokens"] + len(reply), _REST_OF_CONTEXT)
    # A minimum that the reply has reached arrives as 0, and no longer matters.
    min_tokens = body.get("min_tokens", 0) + len(reply) if body.get("min_tokens") else 0
    return {**body, "prompt": prompt, "resume_token_ids": reply, "max_tokens": max_tokens, "min_tokens": min_tokens}
