"""Under each family's published template, an enforced call is what that template writes for the call that is read."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jsonschema
import openai
import pytest
import transformers
from conftest import serving
from template_harness import MODEL, TEMPLATES

FIRST_FREE_ID = 267
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"]
DEEPSEEK = [f"<｜tool▁{name}｜>" for name in ["calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"]]
# For each template: its special tokens, its plain ones, and those that a random model must favour to end a text.
FAMILIES = {
    "qwen3_6": ([], ["<tool_call>", "</tool_call>", "x\n</parameter>"], ["x\n</parameter>"]),
    "gemma4_v10": (["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], [], ['<|"|>']),
    "olmo3_instruct": ([], ["<function_calls>", "</function_calls>", 'x"'], ['x"']),
    "gptoss": (HARMONY, ["assistant", "analysis", "final", 'x"'], ['x"']),
    "deepseekv3_v2": ([], [*DEEPSEEK, 'x"'], ['x"']),
    "deepseekv3_v5": ([], [*DEEPSEEK, 'x"'], ['x"']),
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "exact": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
        "view": {"type": "string", "enum": ["map", "12"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": [1, 2]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "Hi"}]


@contextmanager
def asking(family: str, parent: Path) -> Iterator[Any]:
    """Yields a function that returns a chat's choices. Its first argument has a bias for some of the family's tokens."""
    special, plain, favoured = FAMILIES[family]
    ids = {text: str(FIRST_FREE_ID + index) for index, text in enumerate(special + plain)}
    folder = shutil.copytree(MODEL, parent / "model")
    declared = {id: {"content": text, "special": text in special, "normalized": False} for text, id in ids.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "added_tokens_decoder": declared}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    # A template that prints the date would give the same seed other replies each day.
    flags = ("--chat-template", str(TEMPLATES / f"{family}.jinja"), "--template-date", "2026-12-29")
    with serving(str(folder), *flags) as url:

        def ask(biases: dict[str, int], **options: Any) -> Any:
            chosen = dict.fromkeys(ids, -100) | dict.fromkeys(favoured, 100) | biases
            bias = {ids[text]: value for text, value in chosen.items()}
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                options = {"n": 8, "seed": 1, "max_tokens": 400, "logprobs": True, "logit_bias": bias} | options
                return client.chat.completions.create(model=str(folder), messages=QUESTION, **options).choices

        yield ask


def generated(choice: Any) -> str:
    lists = choice.logprobs.model_dump().values()
    entries = sorted((entry for entries in lists for entry in entries or []), key=lambda entry: entry["position"])
    return b"".join(bytes(entry["bytes"]) for entry in entries[:-1]).decode(errors="replace")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_enforced_call_is_what_the_template_writes(family: str, tmp_path: Path) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(MODEL / "tokenizer.json"), eos_token="</s>")
    template, keys = (TEMPLATES / f"{family}.jinja").read_text(), set()
    with asking(family, tmp_path) as ask:
        choices = ask({}, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=48, temperature=2)
    for choice in choices:
        [call] = choice.message.tool_calls
        arguments = json.loads(call.function.arguments)
        jsonschema.validate(arguments, PARAMETERS)
        assert (call.function.name, choice.message.content, choice.finish_reason) == ("weather", None, "tool_calls")
        keys.add(tuple(arguments))
        if family == "gptoss":
            # The model names the recipient after the channel, where its template does so after the role.
            header = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
            assert generated(choice) == header + call.function.arguments
            continue
        # DeepSeek's templates take the arguments only as text.
        arguments = call.function.arguments if family.startswith("deepseek") else arguments
        calls = [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
        chat = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
        assert generated(choice) in tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    assert {key for given in keys for key in given} == set(PARAMETERS["properties"]) and len(keys) > 1


def test_a_tool_that_a_format_cannot_enforce_is_named(tmp_path: Path) -> None:
    tool = {"type": "function", "function": {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}]}}}
    with asking("qwen3_6", tmp_path) as ask, pytest.raises(openai.BadRequestError, match="the tool `f`: `anyOf`"):
        ask({}, tools=[tool], tool_choice="required")


def test_harmonys_analysis_is_reasoning_and_its_headers_are_in_no_text(tmp_path: Path) -> None:
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 22]}}}
    with asking("gptoss", tmp_path) as ask:
        biases = {"analysis": 0, "final": 0, "<|end|>": 0, 'x"': -100}
        choices = [choice for choice in ask(biases, response_format=schema, n=32) if choice.finish_reason == "stop"]
    reasoned = [choice for choice in choices if getattr(choice.message, "reasoning_content", None)]
    assert reasoned and all(choice.message.content in ("1", "22") for choice in choices)
    for choice in reasoned:
        *thoughts, answer = generated(choice).split("<|end|><|start|>assistant")
        assert answer == f"<|channel|>final<|message|>{choice.message.content}"
        assert all(thought.startswith("<|channel|>analysis<|message|>") for thought in thoughts)
        assert "<|" not in choice.message.reasoning_content
