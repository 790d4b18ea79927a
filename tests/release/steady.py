"""A reply as it is recorded: a stream joined, and without what varies from run to run."""

import json
from typing import Any

from comparison import Observation, as_set, kind_of

from server import Reply

VARYING = {"created", "cached_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens", "kept_drafts"}
TEXTS = {"text", "content", "reasoning_content"}
# Whether every chunk has any other field depends on how tokens fall into chunks.
OF_EVERY_CHUNK = {"id", "object", "created", "model", "system_fingerprint", "seed", "choices", "usage"}
OF_EVERY_CHOICE = {"index", "delta", "text", "token_ids", "logprobs", "finish_reason", "stop_reason"}


def steady(value: Any, key: str = "") -> Any:
    if key in VARYING:
        return kind_of(value)
    if isinstance(value, dict):
        return {name: steady(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [in_order(item) if is_ordered(key, item) else steady(item) for item in value]
    return value


def is_ordered(key: str, item: object) -> bool:
    """The docs promise that the first key of these maps is the chosen token."""
    if not isinstance(item, dict):
        return False
    return key == "prompt_logprobs" or (key == "top_logprobs" and all(type(one) is float for one in item.values()))


def in_order(entries: dict[str, Any]) -> list[list[Any]]:
    return [[name, entry] for name, entry in entries.items()]


def joined(whole: Any, part: Any, key: str = "") -> Any:
    if isinstance(whole, dict) and isinstance(part, dict):
        return whole | {name: joined(whole.get(name), item, name) for name, item in part.items()}
    if type(whole) is type(part) and (isinstance(part, list) or (isinstance(part, str) and key in TEXTS)):
        return whole + part
    return whole if part is None else part


def joined_stream(text: str) -> Observation:
    events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    deltas = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    body, choices = {}, {}
    for chunk in chunks:
        body = joined(body, chunk | {"choices": []})
    for delta in deltas:
        choices[delta["index"]] = joined(choices.get(delta["index"]), delta)
    framing = {
        "ends with done": text.endswith("\n\ndata: [DONE]\n\n"),
        "ids": len({chunk.get("id") for chunk in chunks}),
        "endings": sum(delta.get("finish_reason") is not None for delta in deltas),
        "choices of the last chunk": len(chunks[-1].get("choices", [])),
        "in every chunk": as_set(OF_EVERY_CHUNK.intersection(*chunks)),
        "in every choice": as_set(OF_EVERY_CHOICE.intersection(*deltas)),
        "openings": [steady(delta) for delta in deltas if "role" in delta.get("delta", {})],
    }
    return {"framing": framing, "body": body | {"choices": [choices[index] for index in sorted(choices)]}}


def refusal(reply: Reply) -> Observation:
    """A message's wording is free to change."""
    error = reply.json()["error"]
    return {"status": reply.status} | error | {"message": kind_of(error.get("message"))}


def whole(reply: Reply) -> Observation:
    if reply.status >= 400:
        return refusal(reply)
    seen = joined_stream(reply.text) if reply.media_type == "text/event-stream" else {"body": reply.json()}
    body = seen["body"]
    if "choices" in body and "id" in body:
        made_up, body["id"] = body["id"], body["id"].rpartition("-")[0] + "-<random>"
        if body.get("request_id") == made_up:
            body["request_id"] = "<id>"
    if "error" in body:
        body["error"]["message"] = kind_of(body["error"].get("message"))
    return {"status": reply.status, "type": reply.media_type} | seen | {"body": steady(body)}
