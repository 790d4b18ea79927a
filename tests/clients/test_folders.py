"""A folder means to the server what it means to transformers, or is refused at load by name."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pytest
from conftest import BINARY, first_line
from folder_cases import (
    COMPUTED,
    CONFIG,
    GENERATION,
    GONE,
    NOT_RETOKENIZED,
    PROMPT,
    RECORDING,
    REFUSED,
    RETOKENIZED,
    SETTINGS,
    TEMPLATED,
    TEXTS,
    TOKENIZER,
    UNCHANGED,
    UNUSED,
    Folder,
    declaring,
    roomy,
    token,
    tokenizer_file,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

RECORDED = json.loads(RECORDING.read_bytes())
TOLERANCE = 2e-4
ALLOW = "--allow-unused-weights"
MESSAGES = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a hat"}]
# Making a client takes longer than starting a tiny model.
CLIENT = httpx.Client(timeout=60, trust_env=False)


@contextmanager
def started(folder: Path, *flags: str) -> Iterator[str | None]:
    """Yields the address, or None after a refusal."""
    command = [BINARY, "serve", "--port", "0", "--model", str(folder), *flags]
    with (
        folder.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            line = first_line(server)
            if not line:
                assert server.wait() == 1, log_of(folder)
            yield line.split()[-1] if line else None
        finally:
            server.kill()


def log_of(folder: Path) -> str:
    """Leaves out the folder's path, which holds the test's name and so perhaps the word that is looked for."""
    return folder.with_suffix(".log").read_text("utf-8").replace(str(folder), "")


@contextmanager
def served(folder: Path, *flags: str) -> Iterator[str]:
    with started(folder, *flags) as url:
        assert url, log_of(folder)
        yield url


def refusal(folder: Path, *flags: str) -> str:
    with started(folder, *flags) as url:
        assert url is None, "the folder is served"
    return log_of(folder)


def post(url: str, path: str, **body: object) -> Any:
    reply = CLIENT.post(url + path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def scored(folder: Path, *flags: str) -> tuple[str, list[float]]:
    """Returns the fingerprint and the prompt's logprobs."""
    with served(folder, *flags) as url:
        reply = post(url, "/v1/completions", prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def ids_of_the_file(folder: Path) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return [tokenizer.encode(text).ids for text in TEXTS]


def test_the_recording_is_of_these_cases() -> None:
    assert (RECORDED["prompt"], list(RECORDED["cases"])) == (PROMPT, list(COMPUTED))


@pytest.mark.parametrize("name", COMPUTED)
def test_logprobs_are_those_of_transformers(name: str, tmp_path: Path) -> None:
    right, wrong = (np.array(RECORDED["cases"][name][key]) for key in ("right", "wrong"))
    assert np.abs(right - wrong).max() > 100 * TOLERANCE
    assert np.abs(scored(COMPUTED[name][0].write(tmp_path))[1] - right).max() < TOLERANCE


@pytest.mark.parametrize("name", UNCHANGED)
def test_what_changes_nothing_keeps_the_bits_and_the_fingerprint(name: str, tmp_path: Path) -> None:
    folder = UNCHANGED[name]
    assert scored(folder.write(tmp_path / "edited")) == scored(Folder(folder.family).write(tmp_path / "plain"))


def test_a_trained_head_is_the_same_model_under_either_flag(tmp_path: Path) -> None:
    tied = COMPUTED["a tied flag over a trained head"][0]
    untied = Folder(tied.family, tied.files | {CONFIG: {"tie_word_embeddings": False}})
    assert scored(tied.write(tmp_path / "tied")) == scored(untied.write(tmp_path / "untied"))


def test_sampling_defaults_come_from_the_config_only_without_a_generation_config(tmp_path: Path) -> None:
    defaults = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 1.5}
    folders = [
        {CONFIG: defaults, GENERATION: GONE},
        {GENERATION: defaults | {"eos_token_id": 2}},
        {CONFIG: defaults},
        {},
    ]
    prints = [scored(Folder("llama3", files).write(tmp_path / str(at)))[0] for at, files in enumerate(folders)]
    assert prints[0] == prints[1] != prints[2] == prints[3]


@pytest.mark.parametrize("name", UNUSED)
def test_unused_weights_are_refused_by_name(name: str, tmp_path: Path) -> None:
    culprit, folder, _ = UNUSED[name]
    message = refusal(folder.write(tmp_path))
    assert culprit in message and ALLOW in message


@pytest.mark.parametrize("name", UNUSED)
def test_unused_weights_may_be_allowed_with_a_warning(name: str, tmp_path: Path) -> None:
    culprit, folder, without = UNUSED[name]
    path = folder.write(tmp_path / "with")
    assert scored(path, ALLOW) == scored(without.write(tmp_path / "without"))
    assert culprit in log_of(path)


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_computed_is_refused_by_name(name: str, tmp_path: Path) -> None:
    culprit, folder = REFUSED[name]
    path = folder.write(tmp_path)
    assert culprit in refusal(path)
    assert culprit in refusal(path, ALLOW)


@pytest.mark.parametrize("name", RETOKENIZED | NOT_RETOKENIZED | TEMPLATED)
def test_tokens_are_those_of_transformers(name: str, tmp_path: Path) -> None:
    folder = (RETOKENIZED | NOT_RETOKENIZED | TEMPLATED)[name].write(tmp_path)
    oracle = AutoTokenizer.from_pretrained(folder)
    expected = [oracle.encode(text) for text in TEXTS]
    assert (expected != ids_of_the_file(folder)) == (name in RETOKENIZED)
    with served(folder) as url:
        assert [post(url, "/tokenize", prompt=text)["tokens"] for text in TEXTS] == expected
        for ids in expected:
            assert post(url, "/detokenize", tokens=ids[1:])["prompt"] == oracle.decode(ids[1:])
        chat = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
        assert post(url, "/tokenize", messages=MESSAGES)["tokens"] == chat


def test_a_declared_token_is_scored_and_changes_the_fingerprint(tmp_path: Path) -> None:
    added = tokenizer_file("qwen3")["added_tokens"] + [token("<new>") | {"id": 267}]
    in_file = scored(roomy({}, {TOKENIZER: {"added_tokens": added}}).write(tmp_path / "file"))
    declared, other = (
        scored(roomy(declaring({267: token(text)})).write(tmp_path / text[1:-1])) for text in ("<new>", "<other>")
    )
    assert declared[1] == in_file[1]
    assert len({declared[0], other[0], scored(roomy({}).write(tmp_path / "plain"))[0]}) == 3


def test_declaring_the_tokens_of_the_file_keeps_the_fingerprint(tmp_path: Path) -> None:
    settings = declaring({}) | {"additional_special_tokens": ["<|eot|>"], "extra_special_tokens": {}}
    assert scored(roomy(settings).write(tmp_path / "declared")) == scored(roomy({}).write(tmp_path / "plain"))


def test_a_byte_level_class_keeps_the_splits_that_the_model_was_trained_with(tmp_path: Path) -> None:
    """SmolLM2 is published like this. transformers 5 drops its step that splits digits, and transformers 4 doesn't."""
    steps = [{"type": "Digits", "individual_digits": True}, tokenizer_file("llama3")["pre_tokenizer"]]
    model = tokenizer_file("qwen3")["model"]
    model |= {"vocab": model["vocab"] | {"ĠĠ": 267}, "merges": [*model["merges"], ["Ġ", "Ġ"]]}
    files = {TOKENIZER: {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "model": model}}
    files[SETTINGS] = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>", "unk_token": "<unk>"}
    folder = Folder("qwen3", files).write(tmp_path)
    assert [AutoTokenizer.from_pretrained(folder).encode(text) for text in TEXTS] != ids_of_the_file(folder)
    with served(folder) as url:
        assert [post(url, "/tokenize", prompt=text)["tokens"] for text in TEXTS] == ids_of_the_file(folder)
