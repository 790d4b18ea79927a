"""Which requests are refused and how, and what the odd ones that are accepted give."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import input_cases as cases
import steady
from binaries import Build
from checkpoints import Variants, changed
from comparison import Observation

from server import CHAT, COMPLETIONS, GENERATE, Reply

SAMPLING = {"seed": 1, "max_tokens": 2}
NAME_CHARACTERS = 150


def each(*tables: cases.Values | list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for table in tables:
        if isinstance(table, dict):
            yield from ({field: value} for field, values in table.items() for value in values)
        else:
            yield from table


def name_of(changes: dict[str, Any]) -> str:
    text = json.dumps(changes, default=lambda _: "(gone)")[1:-1].replace('"', "'")
    if len(text) <= NAME_CHARACTERS:
        return text
    return f"{text[:60]}... {len(text)} characters, {hashlib.sha256(text.encode()).hexdigest()[:6]}"


def gist(reply: Reply) -> object:
    """A refusal is its status, type, code and param. A reply goes without its envelope, which other cases pin."""
    seen = steady.whole(reply)
    if "body" not in seen:
        return f"{seen['status']} {seen.get('type')} {seen.get('code')} {seen.get('param')}"
    body = seen["body"]
    if "tokens" in body:
        return body | {"tokens": " ".join(map(str, body["tokens"]))}
    if "choices" not in body:
        return body
    kept = {key: body[key] for key in ("prompt_token_ids", "prompt_logprobs") if key in body}
    kept |= {
        key: body.get(key) for key, usual in [("request_id", "<id>"), ("seed", 1)] if body.get(key, usual) != usual
    }
    form = f"{'streamed' if 'framing' in seen else 'whole'}, prompt of {body.get('usage', {}).get('prompt_tokens')}"
    return [form, kept, *map(gist_of_choice, body["choices"])]


def gist_of_choice(choice: Observation) -> Observation:
    left_out = {"index", "finish_reason", "stop_reason", "message"} | (
        set() if choice.get("sampling_mask") else {"sampling_mask"}
    )
    fields = {
        key: value for key, value in (choice | choice.get("message", {})).items() if key not in left_out | {"role"}
    }
    return fields | {"end": f"{choice.get('finish_reason')} {choice.get('stop_reason')}"}


def observe(build: Build, scratch: Path) -> Observation:
    chat, completion = {"messages": [cases.USER]} | SAMPLING, {"prompt": "a"} | SAMPLING
    generate = {"token_ids": [1, 68], "sampling_params": SAMPLING}
    sampling, conversation = (
        (cases.OF_SAMPLING, cases.SAMPLING_TOGETHER),
        (cases.OF_CONVERSATION, cases.CONVERSATION_TOGETHER),
    )
    # A list of tools takes more than the fixture's own context.
    with build.serve(Variants(scratch).folder("llama3", max_position_embeddings=1024)) as server:

        def tried(path: str, base: dict[str, Any], variations: Iterable[dict[str, Any]]) -> Observation:
            return {name_of(changes): gist(server.post(path, changed(base, changes))) for changes in variations}

        params = each(*sampling, cases.OF_GENERATE_PARAMS, cases.GENERATE_PARAMS_TOGETHER)
        return {
            "chat": tried(
                CHAT, chat, each(cases.OF_BODY, *sampling, *conversation, cases.OF_CHAT, cases.CHAT_TOGETHER)
            ),
            "completions": tried(
                COMPLETIONS, completion, each(cases.OF_BODY, *sampling, cases.OF_COMPLETION, cases.COMPLETION_TOGETHER)
            ),
            "generate": tried(GENERATE, generate, each(cases.OF_BODY, cases.OF_GENERATE, cases.GENERATE_TOGETHER)),
            "generate's sampling_params": {
                name_of(changes): gist(server.post(GENERATE, generate | {"sampling_params": SAMPLING | changes}))
                for changes in params
            },
            "tokenize": tried("/tokenize", {"prompt": "a"}, each(cases.OF_TOKENIZE)),
            "tokenize a chat": tried("/tokenize", {"messages": [cases.USER]}, each(*conversation)),
            "detokenize": tried("/detokenize", {"tokens": [70]}, each(cases.OF_DETOKENIZE)),
        }
