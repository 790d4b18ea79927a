"""A release's audit records: a whole reply and a stream on each generating route.

A record holds only if a later build reads its request into the same prompt, and writes the same reply.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from binaries import Build, run
from checkpoints import Variants
from observe_replies import HISTORY, PET, QUESTION, SCHEMA, TOOLS, TURNS

from server import CHAT, COMPLETIONS, GENERATE

FILE = "audit.jsonl"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# It prints each message whole, so that every key that a template is given shows in the prompt, and its order too.
TEMPLATE = "{# <tool_call> #}{{ messages | tojson }}{{ enable_thinking }}{{ reasoning_effort }}" + TURNS

REASONED = [
    {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
    {"content": "a", "name": "Ann", "role": "user"},
    {"role": "assistant", "reasoning": "Hm.", "content": "b"},
    {"role": "user", "content": "c"},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Feed it."}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "c1", "name": "feed", "arguments": '{"pet": "cat"}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Fed."},
]
CALL_BLOCK = {"type": "tool_use", "id": "c1", "name": "feed", "input": {"pet": "cat"}}
RESULT_BLOCK = {"type": "tool_result", "tool_use_id": "c1", "content": "No.", "is_error": True}
BLOCKS = [
    {"role": "user", "content": "Feed it."},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, CALL_BLOCK]},
    {"role": "user", "content": [RESULT_BLOCK, {"type": "text", "text": "Again."}]},
]
FUNCTION = {"type": "function", "description": "Feeds.", "name": "feed", "parameters": PET}
CUSTOM_TOOL = {"input_schema": PET, "name": "feed", "input_examples": [{"pet": "cat"}]}
SHORT = {"max_tokens": 4, "logprobs": True, "top_logprobs": 1}

REQUESTS: list[tuple[str, dict[str, Any]]] = [
    (CHAT, {"messages": QUESTION, "n": 2} | SHORT),
    (CHAT, {"messages": REASONED, "reasoning_effort": "low"} | SHORT),
    (CHAT, {"messages": HISTORY, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
    (f"{CHAT}/batch", {"messages": [QUESTION, HISTORY]} | SHORT),
    (COMPLETIONS, {"prompt": ["a cat", "the"], "echo": True, "logprobs": 1, "max_tokens": 3}),
    (GENERATE, {"token_ids": [1, 70], "sampling_params": {"max_tokens": 3, "logprobs": 2, "seed": 5}}),
    ("/invocations", {"prompt": "a", "max_tokens": 3}),
    (RESPONSES, {"input": "a cat?", "instructions": "Be brief.", "max_output_tokens": 4, "top_logprobs": 1}),
    (RESPONSES, {"input": ITEMS, "tools": [FUNCTION], "tool_choice": {"type": "function", "name": "feed"}}),
    (
        RESPONSES,
        {"input": "a", "reasoning": {"effort": "none"}, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ),
    (MESSAGES, {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]} | SHORT),
    (
        MESSAGES,
        {
            "messages": BLOCKS,
            "system": "Be brief.",
            "tools": [CUSTOM_TOOL],
            "tool_choice": {"type": "tool", "name": "feed"},
            "max_tokens": 150,
        },
    ),
    (MESSAGES, {"messages": BLOCKS[:1], "thinking": {"type": "disabled"}, "stop_sequences": ["e"]} | SHORT),
]


def model_in(scratch: Path) -> Path:
    folder = Variants(scratch).with_markers(TEMPLATE, "<tool_call>", "</tool_call>")
    config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return folder


def write(build: Build, folder: Path, scratch: Path) -> None:
    records = []
    with build.serve(model_in(scratch)) as server:
        for path, request in REQUESTS:
            if path != GENERATE:
                request = request | {"seed": 5}
            records.append({"path": path, "request": request, "reply": server.ask(path, **request)})
            request = request | {"stream": True}
            lines = server.post(path, request).text.split("\n")
            events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
            records.append({"path": path, "request": request, "reply": events})
    (folder / FILE).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def audit(build: Build, records: Path, scratch: Path) -> subprocess.CompletedProcess[str]:
    return run(build.verirow, "audit", records, "--model", model_in(scratch), "--threads", "1")
