"""Mistral's current folders against transformers, and `tekken.json` against tiktoken, which mistral-common runs it on."""

import base64
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import tiktoken
import torch
import transformers
from conftest import BINARY, serving
from test_judging_oracles import post
from test_older_families import TEXT
from test_oracles import CASES, FAMILIES, NATS, gap, reference, score

TEKKEN = Path(sys.prefix) / "mistral-common/mistral_common/data/tekken_240911.json"
CASE = "mistral3-multimodal"
MULTIMODAL = json.loads((FAMILIES / CASE / "config.json").read_text())
MINISTRAL3 = MULTIMODAL["text_config"]
SHAPE = {key: value for key, value in MINISTRAL3.items() if key != "rope_parameters"}
MIXED_LAYERS = {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
# Each config, and a change to it that must move the logprobs.
CONFIGS = {
    "ministral": (SHAPE | {"model_type": "ministral", **MIXED_LAYERS}, {"layer_types": None}),
    "ministral3": (MINISTRAL3, {"rope_parameters": MINISTRAL3["rope_parameters"] | {"llama_4_scaling_beta": 0.4}}),
    "ministral3 with its default rope": (
        {key: value for key, value in SHAPE.items() if key != "rope_theta"} | {"max_position_embeddings": 512},
        {"rope_parameters": MINISTRAL3["rope_parameters"]},
    ),
    "mistral3 around mistral": (
        MULTIMODAL | {"text_config": SHAPE | {"model_type": "mistral"}, "tie_word_embeddings": False},
        {"text_config": SHAPE | {"model_type": "mistral", "sliding_window": 9}},
    ),
}


@torch.no_grad()
def save_random(config: dict[str, Any], folder: Path) -> Any:
    torch.manual_seed(0)
    (folder / "config.json").write_text(json.dumps(config))
    loader = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    model = loader.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.25)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_that_transformers_wrote(name: str, tmp_path: Path) -> None:
    config, change = CONFIGS[name]
    wanted = reference(save_random(config, tmp_path), CASE)
    shutil.copy(FAMILIES / CASE / "tokenizer.json", tmp_path)
    assert len(CASES[CASE]["token_ids"]) > 3 * MINISTRAL3["rope_parameters"]["original_max_position_embeddings"]
    with serving(str(tmp_path)) as url:
        assert gap(score(url, CASE), wanted) < NATS
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with serving(str(tmp_path)) as url:
        assert gap(score(url, CASE), wanted) > 100 * NATS


def test_tekken_alone(tmp_path: Path) -> None:
    file = json.loads(TEKKEN.read_text("utf-8"))
    size, specials = (file["config"][key] for key in ("default_vocab_size", "default_num_special_tokens"))
    tokens = [base64.b64decode(token["token_bytes"]) for token in file["vocab"][: size - specials]]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    oracle = tiktoken.Encoding("tekken", pat_str=file["config"]["pattern"], mergeable_ranks=ranks, special_tokens={})
    save_random(MINISTRAL3 | {"vocab_size": size, "max_position_embeddings": 4096}, tmp_path)
    shutil.copy(TEKKEN, tmp_path / "tekken.json")
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    generator = random.Random(1)
    texts = [TEXT, *(letter * count for letter in "a =\n.1é" for count in (3, 7, 50))]
    texts += [b"".join(generator.choices(tokens, k=100)).decode(errors="ignore") for _ in range(100)]
    with serving(str(tmp_path)) as url:
        for text in texts:
            ids = [specials + rank for rank in oracle.encode(text)]
            assert post(url, "/tokenize", prompt=text)["tokens"] == [1, *ids], text
            assert post(url, "/detokenize", tokens=ids)["prompt"] == text
        chat = post(url, "/tokenize", messages=[{"role": "user", "content": "Hi [INST]"}])
        assert chat["tokens"] == [1, 3, *(specials + rank for rank in oracle.encode("Hi [INST]")), 4]
        ended = post(url, "/v1/completions", prompt="Hi", allowed_token_ids=[2])["choices"][0]
        assert (ended["text"], ended["finish_reason"]) == ("", "stop")

    file["vocab"][97]["token_bytes"] = "Yg=="
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    command = [BINARY, "serve", "--port", "0", "--model", str(tmp_path)]
    assert (
        "tekken.json: entry 97 of `vocab`"
        in subprocess.run(command, check=False, capture_output=True, text=True).stderr
    )
