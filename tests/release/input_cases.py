"""Values for each field of a request: at its limits, past them, and of other types.

The tables don't say which are refused; a recording does. They leave out the refusal of what is planned:
`truncate_prompt_tokens`, `thinking_token_budget`, more than 20 alternatives, and further keywords of JSON schemas.
"""

from typing import Any

from checkpoints import GONE

# Each field alone takes each of its values.
Values = dict[str, list[Any]]

VOCABULARY = 267
FLAG = [None, True, False, 1, "true"]
OFF = [None, False, "", [], {}]
UNSUPPORTED = [*OFF, True, 0, ["x"]]
USER = {"role": "user", "content": "a"}
FUNCTION = {"type": "function", "function": {"name": "f"}}
BOOLEAN = {"type": "boolean"}


def alike(fields: list[str], values: list[Any]) -> Values:
    return dict.fromkeys(fields, values)


def tool(**function: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f"} | function}


def calling(**call: object) -> list[dict[str, Any]]:
    return [USER, {"role": "assistant", "tool_calls": [call]}]


def said(content: object, role: object = "user", **fields: object) -> list[dict[str, Any]]:
    return [{"role": role, "content": content} | fields]


# These are in the body on every generating route.
OF_BODY: Values = {
    "model": [None, "tiny", "other", "", 5],
    "stream": FLAG,
    "stream_options": [None, {}, True, {"include_usage": True}, {"include_usage": 1}, {"continuous_usage_stats": ""}],
    "cache_salt": [None, "", "salt", 5],
    "priority": [None, -(2**63), 2**63 - 1, 2**63, 1.0, 1.5, "1"],
    "return_token_ids": FLAG,
    "return_kept_drafts": FLAG,
    "return_tokens_as_token_ids": FLAG,
    "user": ["someone", 5],
    "unknown": [{"a": [1]}],
}

# These are in the body on the OpenAI routes, and in `sampling_params` on the generate route.
OF_SAMPLING: Values = {
    "max_tokens": [0, 1, 3.0, -1, 1.5, 2**63, 1e300, True, "2"],
    "min_tokens": [None, 0, 2.0, 3, -1, False],
    "n": [None, 1, 2.0, 0, 4097, 1.5, True, "1"],
    "best_of": [None, 1, 2, False],
    "seed": [0, 7.0, -2, -(2**63), 2**64 - 1, 2**64, -(2**64), 1e18, 0.5, "1", True],
    "temperature": [None, 0, -0.0, 1e-60, 1e-30, 2, 2.001, -0.001, "1", True],
    "top_k": [None, -1, 0, 1, 2.0, 2**63 - 1, 2**63, -2, 1.5, False],
    "top_p": [None, 1, 1e-300, 0, 1.001, "1"],
    "min_p": [None, 0, 1, -0.001, 1.001, []],
    "repetition_penalty": [None, 100, 1e-300, 0, 100.1, "1"],
    "frequency_penalty": [None, -2, 2, -2.001, 2.001, "0"],
    "presence_penalty": [None, -2, 2, -2.001, 2.001, False],
    "logit_bias": [
        *[None, {}, [], {"70": 100}, {"70": -100}, {"70": None}, {"70": 100.1}, {"70": "1"}],
        *[{"266": 1}, {"267": 1}, {"-1": 1}, {"070": 1}, {"+70": 1}, {"cat": 1}, {"cat": None}],
    ],
    "allowed_token_ids": [None, [70.0], [70, 70], [266], [], [267], [-1], [70, None], [70] * (VOCABULARY + 1), 70],
    "stop": [None, "", [], [""], "x" * 4096, "x" * 4097, ["é" * 2049], ["x"] * 256, ["x"] * 257, [None], [5], 5, False],
    "stop_token_ids": [None, [], [5.0], [5] * 1024, [5] * 1025, [267], ["5"], 5],
    "ignore_eos": FLAG,
    "include_stop_str_in_output": FLAG,
    "skip_special_tokens": FLAG,
    "logprobs_mode": [None, "raw", "raw_logprobs", "processed", "processed_logprobs", "raw_logits", "", 1],
    "prompt_logprobs": [None, False, True, 0, 1.0, -2, 1025, "1"],
    "logprob_token_ids": [None, [], [5], [267], [5] * 1025, 5],
    "response_format": [
        *[None, {}, "json", {"type": "text"}, {"type": "xml"}, {"type": 5}, {"type": "json_object"}],
        *[{"type": "json_object", "schema": schema} for schema in (BOOLEAN, None, 5)],
        *[{"type": "json_schema", "json_schema": given} for given in (None, {}, 5)],
        *[
            {"type": "json_schema", "json_schema": {"name": 5, "strict": False, "schema": schema}}
            for schema in (BOOLEAN, '{"type": "boolean"}', True, {}, False, "x", {"type": "nonsense"})
        ],
    ],
    "structured_outputs": [
        *[None, {}, [], {"json": None, "regex": None}, {"json": BOOLEAN}, {"json": '{"enum": [1]}'}, {"json": 5}],
        *[{"json": {"type": "integer", "minimum": 2, "maximum": 1}}, {"json": {"$ref": "#/nowhere"}}],
        *[{"json_object": flag} for flag in (True, False, 1)],
        *[{"regex": pattern} for pattern in ("", "a+", "(", 5)],
        *[{"choice": items} for items in (["a", "a"], [""], [], [5], "a", ["a"] * 10_001)],
        *[{"grammar": text} for text in ('root ::= "a"', "root ::= missing", "", 5)],
        *[{"regex": "a", "choice": ["a"]}, {"regex": "a", "json_object": False}, {"regex": "a", "unknown": 1}],
        *[{"regexp": "a"}, {"regexp": ""}, {"structural_tag": "x"}, {"structural_tag": "", "regex": "a"}],
        *[{"disable_additional_properties": flag, "json": BOOLEAN} for flag in (True, False)],
        *[{"disable_any_whitespace": True}, {"disable_any_whitespace": 1}, {"whitespace_pattern": 5}],
    ],
    **alike(["bad_words", "use_beam_search", "guided_json"], UNSUPPORTED),
    **alike(["truncate_prompt_tokens", "thinking_token_budget"], [None, False]),
    **alike(["logits_processors", "prompt_embeds", "ebnf", "grammar", "json_schema", "regex"], ["", "x"]),
    **alike(["guided_choice", "guided_grammar", "guided_regex"], [[], "x"]),
}

SAMPLING_TOGETHER: list[dict[str, Any]] = [
    {"n": 2, "best_of": 2},
    *[{"logprobs": True, "logprob_token_ids": [5] * count, "max_tokens": 1} for count in (1024, 1025)],
    {"min_tokens": 1, "allowed_token_ids": [2, 3]},
    {"min_tokens": 1, "allowed_token_ids": [70], "stop_token_ids": [70]},
    {"logprobs": True, "logprob_token_ids": [5, 5.0, 6], "max_tokens": 1},
    {"logprobs": True, "logprobs_mode": "processed_logprobs", "top_k": 2, "max_tokens": 1},
    {"logprobs": True, "logprobs_mode": "raw_logprobs", "top_k": 2, "max_tokens": 1},
    {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
    {"response_format": {"type": "text"}, "structured_outputs": {"regex": "a"}},
    {"response_format": {"type": "json_object"}, "structured_outputs": {"disable_any_whitespace": True}},
]

# Both a chat and /tokenize take these.
OF_CONVERSATION: Values = {
    "messages": [
        *[GONE, None, [], "a", USER, ["a"], [None], [{}], [{"role": "user"}], [USER] * 65_537],
        *[said("a", role) for role in ("system", "developer", "assistant", "tool", "function", "User", None, 5)],
        *[said(content) for content in ("", None, 5, {}, [], ["a"], "x" * 1024)],
        *[said(None, "assistant"), said("a", name=None, unknown=[1], tool_calls=[]), said("a", tool_calls=5)],
        said([{"type": "text", "text": "a"}, {"text": "b"}, {"type": None, "text": ""}]),
        *[said([part]) for part in ({"type": "text"}, {"type": "text", "text": 5}, {"type": "image_url"})],
        *[calling(function={"name": "f", "arguments": given}) for given in (None, " ", "{", '{"a": 1}', {"a": 1}, 5)],
        *[calling(), calling(function={}), calling(id=5, **FUNCTION), calling(type="custom", function={"name": "f"})],
    ],
    "add_generation_prompt": FLAG,
    "continue_final_message": FLAG,
    "add_special_tokens": FLAG,
    "chat_template_kwargs": [None, {}, {"bos_token": "!"}, {"messages": []}, [], {"many": [0] * 250_000}],
    "chat_template": [*OFF, "x"],
    "documents": [[], [{}]],
    "functions": [None, [], [{"name": "f"}]],
    "tools": [
        *[None, [], {}, [FUNCTION], [FUNCTION, FUNCTION], [{"function": {"name": "f"}}], [{}], ["f"]],
        *[[{"type": "retrieval"}], [tool(name=f"f{index}") for index in range(513)]],
        *[[tool(name=name)] for name in ("a-b.c:d/e_1", "f" * 128, "f" * 129, "", "a b", None, 5)],
        *[[tool(parameters=given, strict=True, description=5)] for given in (None, {}, BOOLEAN, [], "{}")],
    ],
    "tool_choice": [None, "none", "auto", "required", "any", 5, {}, FUNCTION],
    "parallel_tool_calls": FLAG,
}

CONVERSATION_TOGETHER: list[dict[str, Any]] = [
    {"add_generation_prompt": True, "continue_final_message": True},
    {"tool_choice": "none", "tools": 5, "functions": [{}]},
    {"tools": [FUNCTION], "tool_choice": "required"},
    {"tools": [FUNCTION], "tool_choice": {"function": {"name": "f"}}},
    {"tools": [FUNCTION], "tool_choice": tool(name="g")},
    {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools"}},
    {"tools": [tool(parameters=BOOLEAN)], "tool_choice": "required"},
    {"tools": [FUNCTION], "structured_outputs": {"regex": "a"}},
    {"tools": [FUNCTION], "structured_outputs": {"regex": "("}, "tool_choice": "required"},
    {"tools": [FUNCTION], "response_format": {"type": "json_object"}},
]

OF_CHAT: Values = {
    "max_completion_tokens": [None, 1, 3.0, -1, "1"],
    "logprobs": [None, False, 0, 1, "true"],
    "top_logprobs": [None, 0, 0.0, 1, -2, True, "1"],
    "audio": [*OFF, {"voice": "x"}],
    "echo": [False, True],
    "suffix": ["x"],
    "prompt": [5],
}

CHAT_TOGETHER: list[dict[str, Any]] = [
    {"logprobs": True, "top_logprobs": 1.0, "max_tokens": 1},
    {"logprobs": False, "top_logprobs": 1},
    {"max_completion_tokens": 1, "max_tokens": "unread"},
]

OF_COMPLETION: Values = {
    "prompt": [
        *[GONE, None, "", [], [""], [[]], 5, {}, [70.0], [266], [267], [-1], [70, "a"], [None], ["a", [70]], ["a", 70]],
        *[[[70], None], [[70, 1.5]], [70] * 1023, [70] * 1024, "x" * 1024, ["a", "x" * 1024], ["a"] * 4097],
    ],
    "max_completion_tokens": [1, "unread"],
    "logprobs": [None, False, True, 0, 1.0, -2, 1.5, "1"],
    "echo": FLAG,
    "add_special_tokens": FLAG,
    "suffix": [*OFF, "x"],
    "top_logprobs": ["unread"],
    "messages": [5],
    "tools": [5],
}

COMPLETION_TOGETHER: list[dict[str, Any]] = [
    {"max_tokens": None, "max_completion_tokens": 1},
    {"max_tokens": None, "max_completion_tokens": -1},
    {"max_tokens": None, "min_tokens": 17},
    {"max_tokens": 2**63 - 1, "prompt": [70] * 1022},
    {"prompt": "", "add_special_tokens": False},
    {"prompt": [70], "add_special_tokens": "unread"},
    {"prompt": [70] * 1024, "max_tokens": 0},
    {"prompt": [70] * 1025, "max_tokens": 0},
    {"prompt": ["a", "b"], "n": 2049},
    {"prompt": [70], "prompt_logprobs": -1},
    {"prompt": [70], "prompt_logprobs": 1024},
]

OF_GENERATE: Values = {
    "token_ids": [GONE, None, [], [70.0], [267], [-1], [[70]], "a", [70] * 1024],
    "sampling_params": [GONE, None, [], "x"],
    "output_mode": [None, "tokens", "text", "logits", "", 5],
    "request_id": [None, "", "mine", 5],
    "logprobs_mode": ["raw", "x"],
    "temperature": ["unread"],
    "max_tokens": ["unread"],
    "features": UNSUPPORTED,
    **alike(["content_parts", "kv_transfer_params", "ec_transfer_params"], [{}, {"a": 1}]),
    **alike(["response_format", "structured_outputs"], [{}, {"type": "text"}]),
}

OF_GENERATE_PARAMS: Values = {
    "logprobs": [None, False, True, 0, 1.0, 1025, -2, "1"],
    "extra_args": [
        *[None, {}, [], {"unknown": 1}, {"prl_compact_logprobs": True}],
        *[{"prl_sampler_draws": value} for value in (False, True, 4)],
        *[
            {name: value}
            for name in ("prl_replay", "prl_packed_logprobs", "prl_compact_logprobs")
            for value in (None, 1)
        ],
    ],
    "max_completion_tokens": ["unread"],
    "cache_salt": [5],
    "stream": [True],
    **alike(["prompt_logprob_token_ids", "trace_decode_token_ids"], [[], [1]]),
    **alike(["repetition_detection", "watermarking"], [False, {"a": 1}]),
}

GENERATE_PARAMS_TOGETHER: list[dict[str, Any]] = [
    {"extra_args": {"prl_replay": True}, "logprobs_mode": "raw"},
    {"extra_args": {"prl_replay": True}, "logprob_token_ids": [5]},
    {"extra_args": {"prl_replay": True}, "logprob_token_ids": [], "logprobs": False, "top_k": 2},
    {"extra_args": {"prl_compact_logprobs": True}, "logprobs": 1024, "max_tokens": 0},
]

ONE_LOGPROB = {"seed": 1, "max_tokens": 1, "logprobs": 0, "top_k": 2}
GENERATE_TOGETHER: list[dict[str, Any]] = [
    {"stream": True, "sampling_params": {"logprobs": 1, "extra_args": {"prl_compact_logprobs": True}}},
    {"logprobs_mode": "raw", "sampling_params": ONE_LOGPROB},
    {"logprobs_mode": "raw", "sampling_params": ONE_LOGPROB | {"logprobs_mode": "processed"}},
]

OF_TOKENIZE: Values = {
    "prompt": [GONE, None, "", 5, ["a"], [70]],
    "messages": [None, [USER]],
    "add_special_tokens": FLAG,
    "return_token_strs": FLAG,
    "model": ["tiny", "other", 5],
    "tools": ["unread"],
}

OF_DETOKENIZE: Values = {
    "tokens": [GONE, None, [], [70.0], [266], [267], [-1], [None], ["70"], 70],
    "model": [None, "other"],
    "unknown": [1],
}
