"""Each family's tokenizer settings give transformers' ids from a folder, and llama.cpp's from a GGUF file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from folder_cases import SETTINGS, TOKENIZER
from test_folders import CLIENT, post, served
from tokenizer_cases import (
    DECOMPOSED,
    FOLDERS,
    GGUFS,
    MESSAGES,
    RECORDING,
    TYPED_MESSAGES,
    WHOLE_WORD,
    Format,
)
from transformers import AutoTokenizer

RECORDED = json.loads(RECORDING.read_bytes())
IMAGE_TOKEN = "<image_soft_token>"


def ids_of(url: str, **body: object) -> list[int]:
    return post(url, "/tokenize", **body)["tokens"]


def served_ids(url: str, form: Format) -> dict[str, Any]:
    return {
        "texts": [ids_of(url, prompt=text) for text in form.texts()],
        "chat": ids_of(url, messages=MESSAGES),
        "typed": ids_of(url, messages=TYPED_MESSAGES),
    }


def oracle_of(folder: Path) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def chat_ids(oracle: Any, messages: list[dict[str, str]]) -> list[int]:
    return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_the_ids_of_transformers(name: str, tmp_path: Path) -> None:
    case = FOLDERS[name]
    folder = case.write(tmp_path / "with")
    oracle = oracle_of(folder)
    without_spare = oracle_of(replace(case, form=case.form.without_spare()).write(tmp_path / "without"))
    expected = {
        "texts": [oracle.encode(text) for text in case.form.texts()],
        "chat": chat_ids(oracle, MESSAGES),
        "typed": chat_ids(without_spare, TYPED_MESSAGES),
    }
    with served(folder) as url:
        assert served_ids(url, case.form) == expected
        for text in (DECOMPOSED, WHOLE_WORD):
            assert ids_of(url, prompt=text) == oracle.encode(text)
        assert post(url, "/detokenize", tokens=expected["chat"])["prompt"] == oracle.decode(expected["chat"])


def test_the_recording_is_of_these_cases() -> None:
    assert list(RECORDED) == list(GGUFS)


@pytest.mark.parametrize("name", GGUFS)
def test_a_gguf_file_gives_the_ids_of_llama_cpp(name: str, tmp_path: Path) -> None:
    case = GGUFS[name]
    with served(case.write(tmp_path / "model.gguf")) as url:
        assert served_ids(url, case.form) == RECORDED[name]


@pytest.mark.parametrize(("name", "text"), [("Qwen3", DECOMPOSED), ("SmolLM3", WHOLE_WORD), ("Llama 3", WHOLE_WORD)])
def test_a_gguf_file_keeps_the_steps_that_the_model_was_trained_with(name: str, text: str, tmp_path: Path) -> None:
    """llama.cpp doesn't compose Qwen's letters, and it looks whole words up for Llama 3 but not for SmolLM3."""
    with served(GGUFS[name].write(tmp_path / "model.gguf")) as url:
        assert ids_of(url, prompt=text) == oracle_of(FOLDERS[name].write(tmp_path)).encode(text)


@pytest.mark.parametrize("place", [TOKENIZER, SETTINGS])
def test_a_token_without_a_row_refuses_only_the_requests_that_use_it(place: str, tmp_path: Path) -> None:
    """gemma-3-1b has the tokenizer of its multimodal siblings, and a narrower embedding."""
    plain = FOLDERS["Gemma 3"]
    in_file = replace(plain, without_rows=(IMAGE_TOKEN,))
    in_settings = replace(plain, settings=plain.settings | {"image_token": IMAGE_TOKEN})
    folder = (in_file if place == TOKENIZER else in_settings).write(tmp_path / "with")
    image_id = oracle_of(folder).convert_tokens_to_ids(IMAGE_TOKEN)
    typed = [{"role": "user", "content": IMAGE_TOKEN}]

    def replies(url: str) -> list[Any]:
        options = {"temperature": 0, "seed": 1, "max_tokens": 3}
        completion = post(url, "/v1/completions", prompt="The cat", logprobs=3, **options)
        return [completion["choices"], ids_of(url, messages=typed)]

    with served(plain.write(tmp_path / "plain")) as url:
        expected = replies(url)
    with served(folder) as url:
        for path, body, culprit in [
            ("/v1/completions", {"prompt": f"a {IMAGE_TOKEN}"}, IMAGE_TOKEN),
            ("/v1/completions", {"prompt": [2, image_id]}, "prompt"),
            ("/v1/completions", {"prompt": "a", "logit_bias": {image_id: 1}}, "logit_bias"),
            ("/tokenize", {"prompt": IMAGE_TOKEN, "return_token_strs": True}, IMAGE_TOKEN),
            ("/detokenize", {"tokens": [image_id]}, "tokens"),
        ]:
            reply = CLIENT.post(url + path, json=body)
            assert reply.status_code == 400 and culprit in reply.text, reply.text
        assert replies(url) == expected
