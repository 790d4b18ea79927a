"""A random model's replies under intricate schemas, held to an independent validator."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import httpx
import jsonschema
import pydantic
import pytest
from conftest import FIXTURES, serving

SOURCE = FIXTURES / "families" / "qwen3"
FLAG, SMALL = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 4}
FLAGS = {"type": "object", "properties": dict.fromkeys("abc", FLAG)}


def of_type(annotation: Any) -> dict[str, Any]:
    return pydantic.TypeAdapter(annotation).json_schema()


def text(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": pattern}


SCHEMAS = {
    "a set of strings": of_type(Annotated[set[str], pydantic.Field(min_length=4)]),
    "a set of integers": {
        "type": "object",
        "properties": {"ids": of_type(Annotated[set[int], pydantic.Field(min_length=5)])},
        "required": ["ids"],
    },
    "a set of constants": of_type(set[Literal["a", "b", "c"]]),
    "a decimal": of_type(Annotated[Decimal, pydantic.Field(max_digits=4, decimal_places=2)]),
    "listed keys": of_type(dict[Literal["x", "y"], bool]),
    "keys with a format": of_type(dict[UUID, bool]),
    "keys with a pattern": {
        "type": "object",
        "propertyNames": {"pattern": "^[ab]+$", "maxLength": 3},
        "additionalProperties": FLAG,
    },
    "an address": text(r"^(?!\.)(?!.*\.\.)[ab.]{0,5}[ab]@([ab]{1,2}\.){1,2}[ab]{2}$"),
    "a password": text(r"^(?=.*[a-c])(?=.*\d)[a-c\d]{2,4}$"),
    "a word left out": text("^((?!ab)[ab]){2,5}$"),
    "overlapping ranges": {"oneOf": [SMALL, SMALL | {"minimum": 3, "maximum": 7}]},
    "overlapping texts": {"oneOf": [text("^[ab]{1,2}$"), text("^[bc]{1,2}$"), {"enum": ["a", "z"]}]},
    "one of two members": FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "optional tags": {"oneOf": [{"type": "object", "properties": {"kind": {"const": tag}, tag: FLAG}} for tag in "ab"]},
    "not both": FLAGS | {"not": {"required": ["a", "b"]}},
    "not these": SMALL | {"maximum": 12, "not": {"enum": [0, 2]}},
    "dependent names": FLAGS | {"dependentRequired": {"a": ["b", "c"]}},
    "a dependent schema": FLAGS
    | {"dependentSchemas": {"a": {"properties": {"b": {"const": True}}, "required": ["b"]}}},
    "a condition": FLAGS
    | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}, "else": {"required": ["c"]}},
    "contains": {"type": "array", "items": SMALL, "contains": {"const": 3}, "maxContains": 1, "maxItems": 4},
    "counted members": FLAGS | {"minProperties": 2, "maxProperties": 2},
    "overlapping patterns": {"type": "object", "patternProperties": {"^[ab]$": SMALL, "^[bc]$": {"const": 9}}},
    "an endless branch": {
        "anyOf": [SMALL, {"$ref": "#/$defs/a"}],
        "$defs": {"a": {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}},
    },
}


@pytest.fixture(scope="module")
def tiny_url() -> Iterator[str]:
    with serving(str(SOURCE)) as url:
        yield url


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_reply_is_valid(tiny_url: str, name: str) -> None:
    vocabulary = json.loads((SOURCE / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    # Few and short values make a repetition or an overlap likely.
    bias = {vocabulary[letter]: 9 for letter in '"ab.,]}01'}
    constraint = {"json": SCHEMAS[name], "disable_any_whitespace": True}
    request = {"prompt": "a", "n": 48, "seed": 1, "temperature": 2, "max_tokens": 200, "logit_bias": bias}
    reply = httpx.post(f"{tiny_url}/v1/completions", json=request | {"structured_outputs": constraint}, timeout=300)
    assert reply.status_code == 200, reply.text
    texts = {choice["text"] for choice in reply.json()["choices"] if choice["finish_reason"] == "stop"}
    assert len(texts) >= 3
    for found in texts:
        jsonschema.validate(json.loads(found), SCHEMAS[name], format_checker=jsonschema.FormatChecker())
