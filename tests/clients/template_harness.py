"""Published chat templates, each on a tiny model, with transformers' rendering beside the server's."""

import datetime
import functools
import importlib.util
import json
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jinja2
import transformers
from conftest import FIXTURES, serving
from huggingface_hub import hf_hub_download

MODEL = FIXTURES / "families" / "qwen3"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# Some templates print the date.
TODAY = datetime.datetime(2031, 2, 3)
DATE_FLAGS = ("--template-date", TODAY.date().isoformat())


@dataclass
class Refusal:
    """The error in a reply with the status 400."""

    message: str
    param: str | None


def source_of(name: str) -> str:
    if name == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text("utf-8")
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def copy_of_model(parent: Path, template: str | None) -> Path:
    folder = shutil.copytree(MODEL, parent / "model")
    (folder / "chat_template.jinja").unlink()
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


@contextmanager
def serving_template(template: str, parent: Path) -> Iterator[str]:
    with serving(str(copy_of_model(parent, template)), *DATE_FLAGS) as url:
        yield url


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def try_post(url: str, body: dict[str, Any]) -> Any:
    try:
        return post(url, body)
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 400, error.read()
            details = json.load(error)["error"]
        return Refusal(details["message"], details.get("param"))


def with_text_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with each call's arguments as a JSON text, which is how OpenAI's clients send them."""
    messages = json.loads(json.dumps(messages))
    for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def prompt_of(url: str, body: dict[str, Any]) -> str | Refusal:
    """Returns the text of the server's prompt. The model must have the tokenizer of `MODEL`."""
    reply = try_post(f"{url}/tokenize", {**body, "messages": with_text_arguments(body["messages"])})
    if isinstance(reply, Refusal):
        return reply
    return reference_tokenizer().backend_tokenizer.decode(reply["tokens"], skip_special_tokens=False)


@functools.cache
def reference_tokenizer() -> Any:
    file = str(MODEL / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<s>", eos_token="</s>")


def reference_prompt(template: str, body: dict[str, Any]) -> str | None:
    """Returns what transformers renders for a request's body, or None if the template fails."""
    options = {"add_generation_prompt": True, **body, **body.get("chat_template_kwargs", {})}
    messages = options.pop("messages")
    options.pop("chat_template_kwargs", None)
    with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY)):
        try:
            return reference_tokenizer().apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError):
            return None
