"""Adapters against PEFT, and routed experts against transformers' routers, on each family's tiny checkpoint."""

import base64
import io
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy
import peft
import pytest
import requests
import torch
import transformers
from conftest import BINARY, FIXTURES, serving
from transformers.pytorch_utils import Conv1D

NATS = 2e-4
FAMILIES = FIXTURES / "families"
CASES = json.loads((FAMILIES / "expected.json").read_text("utf-8"))["cases"]
# transformers can't train these as they are stored.
PLAIN = [name for name in CASES if not name.endswith(("fp8", "mxfp4"))]


def load(name: str) -> Any:
    is_multimodal = "text_config" in json.loads((FAMILIES / name / "config.json").read_text("utf-8"))
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return loader.from_pretrained(FAMILIES / name, dtype=torch.float32, attn_implementation="eager")


def reference(model: Any, name: str) -> torch.Tensor:
    vocabulary = transformers.PreTrainedTokenizerFast(tokenizer_file=str(FAMILIES / name / "tokenizer.json")).vocab_size
    tokens = torch.tensor([CASES[name]["token_ids"]])
    with torch.no_grad():
        logits = model(input_ids=tokens).logits[0, :-1]
        # With LongRoPE, what follows a row must not choose its factors.
        if model.config.model_type == "phi3":
            original = model.config.original_max_position_embeddings
            logits[:original] = model(input_ids=tokens[:, :original]).logits[0]
    logprobs = logits[:, :vocabulary].double().log_softmax(-1)
    return logprobs.gather(1, tokens[0, 1:, None])[:, 0]


def score(url: str, name: str, **fields: Any) -> dict[str, Any]:
    body = {"prompt": CASES[name]["token_ids"], "echo": True, "logprobs": 0, "max_tokens": 0, **fields}
    reply = requests.post(f"{url}/v1/completions", json=body)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]


def gap(choice: dict[str, Any], wanted: torch.Tensor) -> float:
    return (torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - wanted).abs().max().item()


def train(name: str, folder: Path, **settings: Any) -> torch.Tensor:
    """Saves a random adapter, and returns the logprobs that PEFT gives when it reads that back."""
    torch.manual_seed(0)
    model = load(name)
    linear = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    in_layers = [path for path in linear if "layer" in path or ".h." in path]
    in_text_layers = [path for path in in_layers if "vis" not in path and "audio" not in path]
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": in_text_layers, **settings})
    model = peft.get_peft_model(model, config)
    for path, weight in model.named_parameters():
        if "lora_B" in path:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return reference(peft.PeftModel.from_pretrained(load(name), folder), name)


def check(model: Path, name: str, folder: Path, wanted: torch.Tensor) -> None:
    with serving(str(model), "--lora-modules", f"trained={folder}") as url:
        apart, moved = gap(score(url, name, model="trained"), wanted), gap(score(url, name), wanted)
    print(f"{apart:.1e} nats from PEFT, and {moved:.1e} without the adapter")
    assert apart < NATS and moved > 100 * NATS


@pytest.mark.parametrize("name", PLAIN)
def test_an_adapter_on_every_linear_module(name: str, tmp_path: Path) -> None:
    check(FAMILIES / name, name, tmp_path, train(name, tmp_path))


SETTINGS = {
    "use_rslora": {"use_rslora": True, "r": 9},
    # The first pattern that fits counts, and one must begin at a dot.
    "alpha_pattern": {"alpha_pattern": {"proj": 1, r"layers\.1\..*v_proj": 30, "v_proj": 2, "^mlp.up_proj": 50}},
    "rank_pattern": {"rank_pattern": {"q_proj": 20, "down_proj": 1}, "target_modules": "all-linear"},
    "target_modules": {"target_modules": r"(?!.*\.0\.).*\.(k|gate)_proj"},
    "layers_to_transform": {"target_modules": ["o_proj", "up_proj"], "layers_to_transform": [1]},
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting(setting: str, tmp_path: Path) -> None:
    wanted = train("llama3", tmp_path, **SETTINGS[setting])
    check(FAMILIES / "llama3", "llama3", tmp_path, wanted)
    with serving(str(tmp_path)) as url:
        assert gap(score(url, "llama3"), wanted) < NATS
    if setting in ("use_rslora", "alpha_pattern"):
        file = tmp_path / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {setting: None}))
        with serving(str(tmp_path)) as url:
            assert gap(score(url, "llama3"), wanted) > 100 * NATS


@pytest.mark.parametrize("name", ["mixtral", "granite", "phi3", "gemma4"])
def test_a_gguf_file_takes_an_adapter(name: str, tmp_path: Path) -> None:
    check(FIXTURES / "gguf" / f"{name}.gguf", name, tmp_path, train(name, tmp_path))


def test_a_gguf_file_with_its_heads_in_another_order_refuses_one(tmp_path: Path) -> None:
    train("qwen3_5", tmp_path)
    command = [BINARY, "serve", "--port", "0", "--model", FIXTURES / "gguf" / "qwen3_5.gguf"]
    command += ["--lora-modules", f"a={tmp_path}"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 1 and "linear_attn" in ended.stderr


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe-sparse", "gpt_oss"])
def test_routed_experts(name: str) -> None:
    model, tokens = load(name), torch.tensor([CASES[name]["token_ids"][:-1]])
    config = model.config
    wanted = numpy.zeros((tokens.shape[1], config.num_hidden_layers, config.num_experts_per_tok), numpy.uint8)

    def record(layer: int, chosen: torch.Tensor) -> None:
        wanted[:, layer] = chosen.sort().values.numpy()

    # A layer's experts are called with the rows, and then with each row's choices.
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs, path=path: record(int(path.split(".")[2]), inputs[1]))
    with torch.no_grad():
        model(tokens)
    assert len(numpy.unique(wanted, axis=0)) > 4

    with serving(str(FAMILIES / name), "--enable-return-routed-experts") as url:
        for _cold_and_cached in range(2):
            found = numpy.load(io.BytesIO(base64.b64decode(score(url, name)["routed_experts"])))
            assert found.dtype == wanted.dtype and numpy.array_equal(found, wanted)
    with serving(str(FAMILIES / name), "--enable-return-routed-experts", "prime-rl") as url:
        packed = score(url, name, routed_experts_prompt_start=5)["routed_experts"]
        found = numpy.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])
        assert list(packed) == ["data", "shape", "start", "dtype"] and numpy.array_equal(found, wanted[5:])
