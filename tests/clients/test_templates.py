"""Each family's published chat template renders as it does in transformers."""

import datetime
import json
import shutil
import urllib.error
import urllib.request
from importlib.metadata import files
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jinja2
import pytest
import tokenizers
import transformers
from conftest import FIXTURES, serving
from huggingface_hub import hf_hub_download

SHIPPED_BY_TRL = [
    *("llama3", "llama3_1", "llama3_2", "mistral", "mistral_v2", "mistral_v3", "smollm2", "deepseek_r1_distill"),
    *("qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "mistral_medium_3_5"),
]
# The others' templates have no tool calls, which the server then writes into the messages itself.
WRITE_CALLS = {
    "mistral_medium_3_5",
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "qwen3_instruct_2507",
    "qwen3_thinking_2507",
}
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Is 1 < 2 & 'é' a {{ letter }}?\n"}
ASSISTANT = {"role": "assistant", "content": "<think>\nIt is.\n</think>\n\nYes, both "}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"q": "<é>", "n": [1e-7, None]}}}
TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok", "tool_call_id": "abcdefghi"},
]
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds <it>", "parameters": {"properties": {}}}}
REQUESTS: list[dict[str, Any]] = [
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, ASSISTANT, USER]},
    {"messages": [USER, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}], "open": False},
    {"messages": [SYSTEM, USER], "variables": {"enable_thinking": False}},
    {"messages": [USER, {"role": "assistant", "content": "The city is "}], "open": False, "continue": True},
    {"messages": [USER, *TOOL_TURNS], "variables": {"tools": [TOOL]}},
    {"messages": [SYSTEM, USER], "with_tools": True},
    {"messages": [USER, USER]},
]


def source_of(name: str) -> str:
    if name == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text("utf-8")
    return next(file for file in files("trl") if file.name == f"{name}.jinja").read_text("utf-8")


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


@pytest.mark.parametrize("name", [*SHIPPED_BY_TRL, "smollm3"])
def test_rendering_equals_that_of_transformers(name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    folder = shutil.copytree(FIXTURES / "families" / "qwen3", tmp_path / "model")
    template, today = source_of(name), datetime.datetime(2031, 2, 3)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="</s>", chat_template=template
    )
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: today))
    rendered = 0
    with serving(str(folder), "--template-date", today.date().isoformat()) as url:
        for request in REQUESTS:
            messages, variables = request["messages"], request.get("variables", {})
            ends = {"add_generation_prompt": request.get("open", True), "continue_final_message": "continue" in request}
            body = {"messages": messages, "chat_template_kwargs": variables, **ends}
            if messages[1:] == TOOL_TURNS:
                # As OpenAI's clients send them.
                call = {**CALL, "function": {"name": "f", "arguments": json.dumps(CALL["function"]["arguments"])}}
                body = {"messages": [USER, {**TOOL_TURNS[0], "tool_calls": [call]}, TOOL_TURNS[1]], **variables}
                if name not in WRITE_CALLS:
                    prompt = post(f"{url}/detokenize", post(f"{url}/tokenize", body))["prompt"]
                    assert all(
                        part in prompt
                        for part in ["Finds <it>", json.dumps(CALL["function"], ensure_ascii=False), "ok"]
                    )
                    continue
            if "with_tools" in request:
                if name not in {*WRITE_CALLS, "smollm3"}:
                    continue
                body, variables = {**body, "tools": [TOOL]}, {"tools": [TOOL]}
            try:
                wanted = tokenizer.apply_chat_template(messages, tokenize=False, **ends, **variables)
            except jinja2.TemplateError:
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    post(f"{url}/tokenize", body)
                continue
            tokens = post(f"{url}/tokenize", body)["tokens"]
            assert post(f"{url}/detokenize", {"tokens": tokens})["prompt"] == wanted
            assert tokens == tokenizer(wanted, add_special_tokens=False).input_ids
            rendered += 1
    assert rendered >= 3


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_a_typed_control_token_is_spelled_as_if_it_were_not_one(family: str, tmp_path: Path) -> None:
    folder = shutil.copytree(FIXTURES / "families" / family, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}", "utf-8")
    settings = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    next(token for token in settings["added_tokens"] if token["content"] == "<s>")["content"] = "<never>"
    settings["model"]["vocab"]["<never>"] = settings["model"]["vocab"].pop("<s>")
    without = tokenizers.Tokenizer.from_str(json.dumps(settings))
    texts = ["<s>the é <s> and", "then<s>", " the end"]
    with serving(str(folder)) as url:
        tokens = post(f"{url}/tokenize", {"messages": [{"role": "user", "content": text} for text in texts]})["tokens"]
    assert tokens == without.encode("".join(f"{text}</s>" for text in texts), add_special_tokens=False).ids
