"""`chat` on a model that thinks and calls tools, against the chat route."""

import json
import shutil
from collections.abc import Iterator
from typing import Any

import pytest
from conftest import FIXTURES
from verirow import LLM, CompletionOutput, SamplingParams

CHAT = [{"role": "user", "content": "Hi"}]
THINK_END = 268
EOT = 3
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|eot|>{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
)


@pytest.fixture(scope="module")
def llm(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LLM]:
    folder = shutil.copytree(FIXTURES / "families" / "qwen3", tmp_path_factory.mktemp("chat") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token_id, text in [(THINK_END - 1, "<think>"), (THINK_END, "</think>")]:
        marker = {"id": token_id, "content": text, "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | marker)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with LLM(folder, chat_template=TEMPLATE, threads=1) as loaded:
        yield loaded


def both(llm: LLM, tools: Any = None, **given: Any) -> tuple[CompletionOutput, dict[str, Any]]:
    """Returns the reply of `chat` and the route's message, after checking that they have the same bits."""
    fields = {"seed": 1, "max_tokens": 100, "thinking_token_budget": 4, "prompt_logprobs": 1, **given}
    [output] = llm.chat(CHAT, SamplingParams(logprobs=2, **fields), tools=tools)
    body = {"messages": CHAT, "tools": tools, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    served = llm.request("/v1/chat/completions", body | fields)
    [choice] = served["choices"]
    [reply] = output.outputs
    assert output.prompt_token_ids == served["prompt_token_ids"]
    assert output.prompt == llm.get_tokenizer().decode(served["prompt_token_ids"])
    scored = zip(output.prompt_token_ids[1:], served["prompt_logprobs"][1:], strict=True)
    assert output.prompt_logprob_arrays.logprobs.tolist() == [row[str(token)]["logprob"] for token, row in scored]
    assert (reply.token_ids, reply.stop_reason) == (choice["token_ids"], choice["stop_reason"])
    entries = [entry for part in choice["logprobs"].values() for entry in part or []]
    entries.sort(key=lambda entry: entry["position"])
    top = [[alternative["logprob"] for alternative in entry["top_logprobs"]] for entry in entries]
    assert reply.logprob_arrays.top_logprobs.tolist() == top
    return reply, choice["message"]


def test_a_grammar_applies_after_the_reasoning(llm: LLM) -> None:
    reply, message = both(llm, structured_outputs={"choice": ["yes"]})
    assert message["reasoning_content"] and message["content"] == "yes"
    assert reply.text == llm.get_tokenizer().decode(reply.token_ids[:-1], skip_special_tokens=True)
    assert reply.text.partition("</think>")[2].lstrip() == "yes"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "xx"}, "xxxx</think>"),
        ({"stop": "xx", "include_stop_str_in_output": True}, "xxxx</think>xx"),
        ({"stop": "xx", "min_tokens": 8}, "xxxx</think>xx"),
        ({"stop_token_ids": [THINK_END]}, "xxxx"),
        ({"max_tokens": 3}, "xxx"),
    ],
)
def test_the_text_is_cut_only_where_the_reply_stopped(llm: LLM, fields: dict[str, Any], text: str) -> None:
    only_x = {str(llm.get_tokenizer().convert_tokens_to_ids("x")): 100}
    assert both(llm, logit_bias=only_x, **fields)[0].text == text


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "</think>"),
        ({"skip_special_tokens": False}, "<s></think><s><s>"),
        ({"stop": "<s>", "min_tokens": 2}, "</think>"),
        ({"stop": "<s>", "skip_special_tokens": False}, "<s></think>"),
    ],
)
def test_the_text_has_special_tokens_only_on_request(llm: LLM, fields: dict[str, Any], text: str) -> None:
    assert both(llm, logit_bias={"1": 100}, thinking_token_budget=1, max_tokens=4, **fields)[0].text == text


def test_a_strict_tool_is_enforced_and_its_call_stays_in_the_text(llm: LLM) -> None:
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    # The grammar allows the answer or a call, and the bias picks the call.
    tokenizer = llm.get_tokenizer()
    bias = {str(tokenizer.convert_tokens_to_ids("<")): 50, str(EOT): 100}
    reply, message = both(
        llm, tools, logit_bias=bias, thinking_token_budget=0, structured_outputs={"json_object": True}
    )
    [call] = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": 1}
    assert reply.text == tokenizer.decode(reply.token_ids[:-1])
    assert "<tool_call>" in reply.text


def test_a_resumed_chat_has_the_rest_of_the_text(llm: LLM) -> None:
    fields = {"seed": 1, "max_tokens": 30, "thinking_token_budget": 4, "logprobs": 0, "frequency_penalty": 1}
    fields["structured_outputs"] = {"regex": "(a€|é){4}STOP"}
    fields["stop"] = "STO"
    [whole] = llm.chat(CHAT, SamplingParams(**fields))[0].outputs
    assert whole.stop_reason == "STO" and "</think>" in whole.text
    lengths = []
    for count in range(len(whole.token_ids) + 1):
        [rest] = llm.chat(CHAT, SamplingParams(resume_token_ids=whole.token_ids[:count], **fields))[0].outputs
        assert rest.token_ids == whole.token_ids[count:] and rest.logprob_arrays.start == count
        assert rest.logprob_arrays.logprobs.tolist() == whole.logprob_arrays.logprobs[count:].tolist()
        earlier = llm.get_tokenizer().decode(whole.token_ids[:count])
        if count > 4:
            assert (earlier.rstrip("\ufffd") + rest.text).startswith(whole.text)
        assert whole.text.endswith(rest.text)
        lengths.append(len(rest.text))
    assert lengths[0] == len(whole.text) and lengths[-1] == 0 and lengths == sorted(lengths, reverse=True)
