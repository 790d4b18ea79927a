"""GPT-2 and Pythia against transformers in float64, on their real weights."""

import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from conftest import serving
from test_judging_oracles import post
from test_oracles import CASES, FAMILIES, NATS

# f32 itself is further from float64 here than for newer models. GPT-2's logits reach 300, where one rounding is 3e-5,
# and Pythia's attention scores are large. The test prints what transformers gets in f32.
TOLERANCES = {"openai-community/gpt2": 1e-3, "distilbert/distilgpt2": 1e-3, "EleutherAI/pythia-160m": 5e-3}
TEXT = (
    "The horse raced past the barn fell. It's a garden-path sentence, and readers slow down at its last word.\n\n"
    "def surprisal(p):\n        return -log(p)  # in nats\n<|endoftext|>Cafe\u0301 prices rose 12.5% in 東京 🙂 "
) * 2
NEW_TOKENS = 16


@pytest.mark.parametrize("name", TOLERANCES)
@torch.no_grad()
def test_token_ids_and_logprobs(name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    with serving(name) as url:
        reply = post(url, "/v1/completions", prompt=TEXT, echo=True, logprobs=0, **greedy)["choices"][0]["logprobs"]
    ids = torch.tensor(reply["token_ids"])
    assert ids[:-NEW_TOKENS].tolist() == tokenizer(TEXT).input_ids

    def rows(model: Any) -> torch.Tensor:
        return model(ids[None, :-1]).logits[0, :, : len(tokenizer)].double().log_softmax(-1)

    def gap(logprobs: torch.Tensor) -> float:
        return (logprobs - wanted.gather(1, ids[1:, None])[:, 0]).abs().max().item()

    def gap_of(model: Any) -> float:
        return gap(rows(model).gather(1, ids[1:, None])[:, 0])

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="sdpa")
    wanted = rows(model)
    assert wanted[-NEW_TOKENS:].argmax(-1).tolist() == ids[-NEW_TOKENS:].tolist()
    ours = gap(torch.tensor(reply["token_logprobs"][1:], dtype=torch.float64))
    theirs = gap_of(model.float())
    for module in model.modules():
        if hasattr(module, "act"):
            module.act = torch.nn.GELU("none" if "gpt2" in name else "tanh")
    other_gelu = gap_of(model.double())
    print(f"{name}: {ours:.1e} nats; transformers in f32 has {theirs:.1e}, and the other GELU {other_gelu:.1e}")
    assert ours < TOLERANCES[name] < other_gelu / 3


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize("task", ["Sequence", "Token"])
@torch.no_grad()
def test_a_classifier(name: str, task: str, tmp_path: Path) -> None:
    torch.manual_seed(0)
    loader = getattr(transformers, f"AutoModelFor{task}Classification")
    model = loader.from_pretrained(FAMILIES / name, num_labels=3, dtype=torch.float32)
    for weight in (model.score if task == "Sequence" else model.classifier).parameters():
        weight.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FAMILIES / name / file, tmp_path)
    ids = CASES[name]["token_ids"][:20]
    with serving(str(tmp_path)) as url:
        served = post(url, "/pooling", input=ids, task="classify" if task == "Sequence" else "token_classify")
    wanted = model(torch.tensor([ids])).logits[0].softmax(-1)
    assert (torch.tensor(served["data"][0]["data"]) - wanted).abs().max() < NATS < wanted.std() / 100
