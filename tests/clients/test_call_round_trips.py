"""Arguments that a published template has rendered are read back unchanged, in a stream as in a whole reply."""

import json
import random
import re
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
from conftest import serving
from echo_model import DISTANCE, save_echo_model
from template_harness import DATE_FLAGS, post, reference_prompt, source_of, with_text_arguments

CASES = 10


@dataclass
class Format:
    # This matches the calls in what the template writes after the question.
    calls: str
    special: list[str] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    most_calls: int = 2
    takes_text: bool = False
    # The format can't tell a string or a key that matches these from its own syntax.
    ambiguous_text: str = "(?!)"
    ambiguous_key: str = "(?!)"
    quotes_strings: bool = True


TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
DEEPSEEK = Format(
    "<｜tool▁calls▁begin｜>.*<｜tool▁calls▁end｜>",
    plain=[f"<｜tool▁{name}｜>" for name in ["calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"]],
    takes_text=True,
)
QWEN = Format(
    "<tool_call>.*</tool_call>",
    plain=TAGS,
    # A value ends at a line that begins with a tag, or at a closing tag that another tag follows.
    ambiguous_text=r"(^|\n)(</parameter>|<parameter=|</function>)|</parameter>\s*($|<parameter=|</function>)",
    ambiguous_key=">",
    quotes_strings=False,
)
FORMATS = {
    "qwen3": Format("<tool_call>.*</tool_call>", plain=TAGS),
    "qwen3_6": QWEN,
    "qwen3_coder": QWEN,
    "gemma4_v10": Format(
        r"<\|tool_call>.*<tool_call\|>",
        special=["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        # Nothing escapes the marker that ends a string.
        ambiguous_text=r'<\|"\|>',
    ),
    "olmo3_instruct": Format(
        "<function_calls>.*</function_calls>",
        plain=["<function_calls>", "</function_calls>"],
        # A key isn't quoted, so with one of these it could be a positional argument.
        ambiguous_key="[=,()'\"<]",
    ),
    "gptoss": Format(
        r" to=functions\..*(?=<\|call\|>)",
        special=["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"],
        plain=["assistant", "analysis", "final"],
        # This token ends a message wherever it stands.
        ambiguous_text=r"<\|end\|>",
        most_calls=1,
    ),
    "llama3_1": Format(r'\{"name".*\}', special=["<|python_tag|>"], most_calls=1),
    "mistral_medium_3_5": Format(r"\[TOOL_CALLS\].*\}", special=["[TOOL_CALLS]", "[ARGS]"]),
    "deepseekv3_v2": DEEPSEEK,
    "deepseekv3_v5": DEEPSEEK,
}
PIECES = [
    *(
        "a",
        "two words",
        " ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "é",
        "😀",
        "\u2028",
        "\x01",
        '"',
        "'",
        "\\",
        '"C:\\new"',
        "\\u00e9",
    ),
    *(
        "2024",
        "007",
        "1e5",
        "true",
        "None",
        "null",
        "{",
        "}",
        "[",
        "]",
        "(",
        ")",
        ",",
        ":",
        "=",
        ";",
        '["a"]',
        '{"a": 1}',
    ),
    *("<", ">", "</", "&amp;", "```", "</parameter>", "<parameter=a>", "</function>", "<tool_call>", "</tool_call>"),
    *(
        "</function_calls>",
        "<tool_call|>",
        '<|"|>',
        "[TOOL_CALLS]",
        "[ARGS]",
        "<｜tool▁call▁end｜>",
        "<|end|>",
        "<think>",
        "</think>",
    ),
]
KEYS = [
    "a",
    "name",
    "file path",
    "src/main.rs",
    "x-y",
    "é",
    "$top",
    "2",
    "a:b",
    "a,b",
    "a=b",
    "a>b",
    "it's",
    "k[0]",
    "f(x)",
]
NUMBERS = [0, -3, 2024, 2**63, 1.5, -0.25, 1e-7, 1e22, 2.0]
DEFINITIONS = {"year": {"type": "string", "enum": ["2024", "true", "null", "[1]", "a b"]}}


class Generator:
    def __init__(self, seed: str, form: Format) -> None:
        self.random, self.form = random.Random(seed), form

    def text(self) -> str:
        while True:
            text = "".join(self.random.choices(PIECES, k=self.random.randrange(4)))
            if not re.search(self.form.ambiguous_text, text):
                return text

    def keys(self, most: int) -> list[str]:
        keys = [key for key in KEYS if not re.search(self.form.ambiguous_key, key)]
        return self.random.sample(keys, self.random.randint(0, most))

    def nested(self, depth: int) -> Any:
        kind = self.random.randrange(5 if depth else 3)
        if kind == 3:
            return [self.nested(depth - 1) for _ in range(self.random.randrange(3))]
        if kind == 4:
            return {key: self.nested(depth - 1) for key in self.keys(2)}
        return self.text() if kind else self.random.choice([*NUMBERS, True, False, None])

    def text_beside(self, other: str) -> str:
        """Returns a string for a schema that also allows the values which match `other`."""
        while True:
            text = self.text()
            # Without quotes, such a string would be read as the other value.
            if self.form.quotes_strings or not re.fullmatch(other, text, re.DOTALL):
                return text

    def parameter(self) -> tuple[dict[str, Any], Any]:
        """Returns a schema and a value that fits it."""
        choice, string = self.random.choice, {"type": "string"}
        return choice(
            [
                (string, self.text()),
                (string, self.text()),
                ({**string, "minLength": 1}, '"C:\\new"'),
                ({"$ref": "#/$defs/year"}, choice(DEFINITIONS["year"]["enum"])),
                ({"anyOf": [string, {"type": "array"}]}, choice([self.text_beside(r"\[.*\]"), [self.text(), "b.txt"]])),
                ({"anyOf": [string, {"type": "null"}]}, choice([self.text_beside("null|None"), None])),
                ({"type": "number"}, choice(NUMBERS)),
                ({"type": "boolean"}, choice([True, False])),
                ({"type": "array"}, [self.nested(1), self.nested(1)]),
                ({"type": "object"}, {key: self.nested(2) for key in self.keys(2)}),
            ]
        )

    def case(self) -> tuple[list[Any], list[Any]]:
        """Returns some tools, and a call of each."""
        tools, calls = [], []
        for index, name in enumerate(["edit_file", "get-2"][: self.random.randint(1, self.form.most_calls)]):
            parameters = {key: self.parameter() for key in self.keys(6)}
            properties = {key: schema for key, (schema, _) in parameters.items()}
            schema = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
            tools.append({"type": "function", "function": {"name": name, "description": "", "parameters": schema}})
            function = {"name": name, "arguments": {key: value for key, (_, value) in parameters.items()}}
            calls.append({"id": f"abcdefgh{index}", "type": "function", "function": function})
        return tools, calls


def written_by(template: str, form: Format, calls: list[Any]) -> str:
    messages = [{"role": "user", "content": "Question."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    messages = with_text_arguments(messages) if form.takes_text else messages
    prompt = reference_prompt(template, {"messages": messages, "add_generation_prompt": False})
    return re.search(form.calls, prompt.split("Question.")[1], re.DOTALL)[0]


def request_for(url: str, reply: str, tools: list[Any]) -> dict[str, Any]:
    """Returns a request that has `reply` at the distance from which the model copies."""
    message = {"role": "user", "content": f"<unk>{reply}</s>."}
    body = {"messages": [message], "tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    tokens = post(f"{url}/tokenize", body)["tokens"]
    padding = DISTANCE - len(tokens[tokens.index(0) + 1 :])
    assert padding >= 0
    message["content"] += "." * padding
    return {**body, "temperature": 0, "max_tokens": DISTANCE}


def streamed(url: str, body: dict[str, Any]) -> tuple[str, list[Any]]:
    """Returns the content, and the function of each call."""
    with urllib.request.urlopen(url, json.dumps({**body, "stream": True}).encode()) as reply:
        chunks = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
    deltas, functions = [choice["delta"] for chunk in chunks for choice in chunk["choices"]], {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or []):
        function = functions.setdefault(part["index"], {"name": "", "arguments": ""})
        for key in function:
            function[key] += part["function"].get(key) or ""
    return "".join(delta.get("content") or "" for delta in deltas), list(functions.values())


def spelling(name: str, arguments: Any) -> str:
    """Returns a text that tells `true` from 1, and in which the order of keys doesn't count."""
    return json.dumps([name, arguments], sort_keys=True)


def is_read_as(functions: list[Any], calls: list[Any]) -> bool:
    try:
        read = [spelling(function["name"], json.loads(function["arguments"])) for function in functions]
    except json.JSONDecodeError:
        return False
    return read == [spelling(**call["function"]) for call in calls]


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_survive_being_rendered_and_read_back(name: str, tmp_path: Path) -> None:
    template, form, faults = source_of(name), FORMATS[name], []
    folder = save_echo_model(tmp_path, template, form.special, form.plain)
    # Without drafts, each chunk of a stream has one token, which is most often one byte.
    with serving(str(folder), "--allow-control-tokens", "--speculation", "off", *DATE_FLAGS) as url:
        for case in range(CASES):
            tools, calls = Generator(f"{name} {case}", form).case()
            text = written_by(template, form, calls)
            body, route = request_for(url, text, tools), f"{url}/v1/chat/completions"
            message = post(route, body)["choices"][0]["message"]
            content, functions = (
                message["content"] or "",
                [call["function"] for call in message.get("tool_calls") or []],
            )
            if content or not is_read_as(functions, calls):
                faults.append(f"case {case}: {text!r} is read as {message}")
            elif (parts := streamed(route, body)) != (content, functions):
                faults.append(f"case {case}: {text!r} is streamed as {parts}")
    assert not faults, "\n".join(faults)
