"""Seeded replies on each route, whole."""

from pathlib import Path
from typing import Any

import steady
from binaries import Build
from checkpoints import FAMILIES, Variants
from comparison import Observation

from server import CHAT, COMPLETIONS, GENERATE, Server

# A route and a body, by name. The name is a key in the recordings, so cases are added and never changed.
Cases = dict[str, tuple[str, dict[str, Any]]]

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a cat?"}]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "rat"]}},
    "required": ["n", "pet"],
}
PET = {"type": "object", "properties": {"pet": {"enum": ["cat", "rat"]}}, "required": ["pet"]}
TOOLS = [{"type": "function", "function": {"name": "feed", "parameters": PET}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "feed", "arguments": '{"pet": "cat"}'}}
HISTORY = [
    {"role": "user", "content": "Feed it."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abc123xyz", "content": "Fed."},
]
# The ids of "a" to "f", and of the three bytes of the euro sign.
LETTERS, EURO_BYTES = list(range(68, 74)), [162, 228, 109]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|eot|>{% endfor %}"
    "{{ tools | tojson if tools }}{% if add_generation_prompt %}assistant: {{ opening }}{% endif %}"
)
# What a template mentions decides the format of calls.
CALL_FORMATS = {
    "tagged": ("{# <tool_call> #}", "<tool_call>", "</tool_call>"),
    "bare": ("{# ipython #}", "<|python_tag|>"),
    "listed": ("{# [TOOL_CALLS] #}", "[TOOL_CALLS]"),
    "named": ("{# [TOOL_CALLS] [CALL_ID] [ARGS] #}", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
}


def chat(**fields: object) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": QUESTION, "seed": 1, "max_tokens": 4} | fields


def completion(**fields: object) -> tuple[str, dict[str, Any]]:
    return COMPLETIONS, {"prompt": "the cat", "seed": 2, "max_tokens": 4} | fields


def rollout(body: dict[str, Any] | None = None, **params: object) -> tuple[str, dict[str, Any]]:
    params = {"seed": 3, "max_tokens": 3} | params
    return GENERATE, {"token_ids": [1, 262, 266], "sampling_params": params} | (body or {})


def sampled(**fields: object) -> tuple[str, dict[str, Any]]:
    """The cheapest reply that shows the distribution which a setting leaves."""
    return completion(**{"max_tokens": 8, "logprobs": 0, "logprobs_mode": "processed"} | fields)


def constrained(**structured: object) -> tuple[str, dict[str, Any]]:
    return completion(max_tokens=40, return_token_ids=True, structured_outputs=structured)


CHATS: Cases = {
    "chat": chat(),
    "chat logprobs": chat(logprobs=True, top_logprobs=2, return_token_ids=True, return_kept_drafts=True),
    "chat 20 alternatives": chat(logprobs=True, top_logprobs=20, max_tokens=1),
    "chat processed": chat(logprobs=True, top_logprobs=3, logprobs_mode="processed", top_k=2, max_tokens=2),
    "chat named ids": chat(logprobs=True, logprob_token_ids=[70, 5], return_tokens_as_token_ids=True, max_tokens=2),
    "chat choices": chat(n=3, return_token_ids=True),
    "chat prompt logprobs": chat(messages=[{"role": "user", "content": ""}], prompt_logprobs=1, max_tokens=0),
    "chat to the end of the context": chat(messages=[{"role": "user", "content": "x" * 242}], max_tokens=None),
    "chat continued": chat(messages=[{"role": "assistant", "content": "a c"}], continue_final_message=True),
    "chat end token": chat(logprobs=True, allowed_token_ids=[2]),
    "chat stop string": chat(logprobs=True, allowed_token_ids=LETTERS[:2], stop=["ab"], max_tokens=20),
    "chat split characters": chat(logprobs=True, structured_outputs={"regex": "€é"}, max_tokens=9),
    "chat json schema": chat(max_tokens=90, response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
    "chat json object": chat(max_tokens=12, response_format={"type": "json_object"}),
    "chat streamed": chat(logprobs=True, top_logprobs=1, n=2, return_token_ids=True, max_tokens=3, **STREAM),
    "chat streamed bare": chat(stream=True),
    "chat streamed running usage": chat(stream=True, stream_options={"continuous_usage_stats": True}),
    "chat streamed stop string": chat(allowed_token_ids=LETTERS[:2], stop="ab", max_tokens=20, **STREAM),
}

COMPLETION_CASES: Cases = {
    "completion": completion(max_tokens=None),
    "completion logprobs": completion(logprobs=3, return_token_ids=True, return_kept_drafts=True),
    "completion 20 alternatives": completion(logprobs=20, max_tokens=1),
    "completion echo": completion(echo=True, logprobs=2),
    "completion scoring": completion(prompt=["a cat", "the €"], echo=True, logprobs=1, max_tokens=0),
    "completion prompts and choices": completion(prompt=[[1, 70], [1, 71, 72]], n=2, return_token_ids=True),
    "completion prompt logprobs": completion(prompt_logprobs=2, add_special_tokens=False),
    "completion named ids": completion(echo=True, logprobs=1, logprob_token_ids=[9, 8], max_tokens=1),
    "completion ids as names": completion(logprobs=1, prompt_logprobs=0, return_tokens_as_token_ids=True),
    "completion broken characters": completion(allowed_token_ids=EURO_BYTES, logprobs=0, max_tokens=12),
    "completion streamed": completion(prompt=["a", "the"], n=2, echo=True, logprobs=1, max_tokens=2, **STREAM),
    "completion streamed prompt logprobs": completion(prompt_logprobs=1, return_token_ids=True, stream=True),
    "greedy": sampled(temperature=0),
    "temperature": sampled(temperature=1.7),
    "top_k": sampled(top_k=5),
    "top_p": sampled(top_p=0.6),
    "min_p": sampled(min_p=0.2),
    "all cutoffs": sampled(temperature=0.8, top_k=30, top_p=0.9, min_p=0.02),
    "repetition_penalty": sampled(repetition_penalty=1.4, allowed_token_ids=LETTERS, prompt="abc"),
    "frequency_penalty": sampled(frequency_penalty=0.7, allowed_token_ids=LETTERS[:3]),
    "presence_penalty": sampled(presence_penalty=-0.9, allowed_token_ids=LETTERS[:3]),
    "logit_bias": sampled(logit_bias={"70": 5.5, "68": 4, "71": -100}),
    "min_tokens": sampled(min_tokens=3, logit_bias={"2": 100}),
    "ignore_eos": sampled(ignore_eos=True, allowed_token_ids=[2, 3, 68]),
    "special tokens shown": sampled(ignore_eos=True, allowed_token_ids=[2, 3, 68], skip_special_tokens=False),
    "stop id": sampled(stop_token_ids=[69], allowed_token_ids=LETTERS[:2]),
    "stop string shown": sampled(stop=["ba", "ab"], include_stop_str_in_output=True, allowed_token_ids=LETTERS[:2]),
    "grammar logprobs": sampled(structured_outputs={"regex": "the [a-f]{3}"}),
    "grammar regex": constrained(regex=r"\d{3}-[a-z]{2,4}"),
    "grammar choice": constrained(choice=["the cat", "a rat", "that"]),
    "grammar gbnf": constrained(grammar='root ::= "(" (root | [0-9]) ")"'),
    "grammar lark": constrained(grammar='start: WORD "=" /[0-9]{2}/\nWORD: "cat" | "rat"'),
    "grammar json": constrained(json=SCHEMA, disable_any_whitespace=True),
    "grammar json spacing": constrained(json=SCHEMA, whitespace_pattern=" ?"),
    "grammar json format": constrained(json={"type": "string", "format": "date"}),
}

COMPACT, REPLAY = {"prl_compact_logprobs": True}, {"prl_replay": True}
ROLLOUTS: Cases = {
    "generate": rollout(),
    "generate native": rollout(logprobs=4, ignore_eos=True),
    "generate compact": rollout(logprobs=4, ignore_eos=True, extra_args=COMPACT),
    "generate raw": rollout(logprobs=1, logprobs_mode="raw", temperature=0.5),
    "generate fillers": rollout(logprobs=4, top_k=2, max_tokens=1),
    "generate whole vocabulary": rollout(logprobs=-1, max_tokens=1, extra_args=COMPACT),
    "generate named ids": rollout(logprob_token_ids=[70, 9], max_tokens=2),
    "generate replay": rollout(top_k=4, extra_args=REPLAY),
    "generate compact replay": rollout(top_k=4, extra_args=REPLAY | COMPACT),
    "generate greedy replay": rollout(temperature=0, extra_args=REPLAY),
    "generate text": rollout({"output_mode": "text", "request_id": "mine", "return_token_ids": True}, n=2),
    "generate prompt logprobs": rollout(prompt_logprobs=1, max_tokens=0),
    "generate grammar": rollout(logprobs=0, max_tokens=9, structured_outputs={"choice": ["cat", "rat"]}),
    "generate streamed": rollout(STREAM | {"output_mode": "text"}, logprobs=1, n=2, max_tokens=2),
    "generate streamed replay": rollout(STREAM, top_k=3, extra_args=REPLAY),
}

MASKED: Cases = {
    "lists": rollout(top_p=0.2, top_k=5, logprobs=1),
    "packed": rollout(top_k=3, logprobs=0, extra_args={"prl_packed_logprobs": True}),
    "without logprobs": rollout(top_k=3),
    "greedy": rollout(temperature=0, logprobs=1, max_tokens=1),
    "raw": rollout(top_k=3, logprobs=0, logprobs_mode="raw", max_tokens=1),
    "control tokens allowed": ("/tokenize", {"messages": [{"role": "user", "content": "a<|eot|>"}]}),
}

TOKENIZING: Cases = {
    "tokenize": ("/tokenize", {"prompt": "the cat €<|eot|>", "return_token_strs": True}),
    "tokenize bare": ("/tokenize", {"prompt": " the cat", "add_special_tokens": False}),
    "tokenize chat": ("/tokenize", {"messages": QUESTION}),
    "tokenize control tokens": ("/tokenize", {"messages": [{"role": "user", "content": "a<|eot|>"}]}),
    "detokenize": ("/detokenize", {"tokens": [1, 262, 266, 162, 3, *EURO_BYTES]}),
}

WITH_TOOLS: Cases = {
    "prompt": ("/tokenize", {"messages": HISTORY, "tools": TOOLS}),
    "required": chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=150),
    "named streamed": chat(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "feed"}}, max_tokens=150, stream=True
    ),
}

# The id 267 is the marker that opens a call.
TAGGED: Cases = {
    "auto": chat(tools=TOOLS),
    "none": chat(tools=TOOLS, tool_choice="none"),
    "parallel": chat(tools=TOOLS, tool_choice="required", max_tokens=250, logit_bias={"2": -100, "3": -100}),
    "calls or an answer": chat(tools=TOOLS, structured_outputs={"json": PET}, max_tokens=150, logit_bias={"267": -100}),
}

# The id 268 is the marker that ends reasoning.
OPENED = {"chat_template_kwargs": {"opening": "<think>"}, "allowed_token_ids": [68, 69, 268], "max_tokens": 6}
THINKING: Cases = {
    "whole": chat(logprobs=True, **OPENED),
    "streamed": chat(stream=True, **OPENED),
    "grammar": chat(structured_outputs={"regex": "a{9}"}, **OPENED),
}

# Text that repeats gives every drafter something to propose.
DRAFTED: Cases = {
    "greedy": sampled(prompt="abab abab abab", allowed_token_ids=LETTERS[:2], temperature=0, max_tokens=12),
    "sampled": sampled(prompt="abab abab abab", allowed_token_ids=LETTERS[:2], max_tokens=12),
}
DRAFTERS = {
    "no drafts": ["--speculation", "off"],
    "lookup": ["--speculation", "lookup", "--draft-tokens", "3"],
    "own copy": ["--draft-model", "self", "--draft-tokens", "3"],
    "draft model": ["--draft-model", FAMILIES / "qwen2", "--draft-quantization", "none", "--draft-tokens", "2"],
}


def answers(server: Server, cases: Cases, prefix: str = "") -> Observation:
    return {prefix + name: steady.whole(server.post(*case)) for name, case in cases.items()}


def description(server: Server, model: Path) -> Observation:
    seen = {
        path: steady.whole(server.get(path)) for path in ("/health", "/tokenizer_info", "/v1/models", "/v1/models/tiny")
    }
    for entry in (*seen["/v1/models"]["body"]["data"], seen["/v1/models/tiny"]["body"]):
        entry["root"] = entry["root"].replace(str(model), "<model>")
    return seen


def observe(build: Build, scratch: Path) -> Observation:
    variants, model = Variants(scratch), FAMILIES / "llama3"
    with build.serve(model) as server:
        seen = description(server, model) | answers(server, CHATS | COMPLETION_CASES | ROLLOUTS | TOKENIZING)
        again = [server.ask(COMPLETIONS, prompt="z" * 40, max_tokens=1)["usage"] for _ in range(2)]
        seen["a repeated prompt is cached"] = again[1]["prompt_tokens_details"]["cached_tokens"] > 0
    with build.serve(FAMILIES / "mistral") as server:
        pieces = {name: (CHATS | COMPLETION_CASES)[name] for name in ("chat logprobs", "completion echo")}
        seen |= answers(server, pieces | TOKENIZING, "pieces: ")
    with build.serve(model, "--return-sampling-mask", "--allow-control-tokens") as server:
        seen |= answers(server, MASKED, "masked: ")
    with build.serve(variants.folder("llama3", max_position_embeddings=1024)) as server:
        seen |= answers(server, WITH_TOOLS, "tools, no format: ")
    for name, (mention, *markers) in CALL_FORMATS.items():
        with build.serve(variants.with_markers(mention + TURNS, *markers)) as server:
            seen |= answers(server, WITH_TOOLS | (TAGGED if name == "tagged" else {}), f"tools, {name}: ")
    with build.serve(variants.with_markers(TURNS, "<think>", "</think>")) as server:
        seen |= answers(server, THINKING, "thinking: ")
    for name, flags in DRAFTERS.items():
        with build.serve(model, *flags) as server:
            seen |= answers(server, DRAFTED, f"{name}: ")
            counts = server.post(*DRAFTED["greedy"]).json()["usage"]["completion_tokens_details"]
            seen[f"{name}: drafts"] = counts["accepted_prediction_tokens"] + counts["rejected_prediction_tokens"] > 0
    return seen
