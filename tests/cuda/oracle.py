"""Compares the server with transformers in f32, on models with the head shapes of published ones. The checkpoints of
the other tests are too small to fill the kernels' tiles."""

import argparse
import json
import math
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import random_model
import torch
import transformers
from cases import run_cases
from serving import check_same_bits, distance, post, prompts, score, serve

NATS = 1e-3
FLAGS = "--max-model-len 2048 --kv-cache-tokens 32768"
VOCABULARY = 1000
SHARED = {"vocab_size": VOCABULARY, "hidden_size": 320, "intermediate_size": 704, "num_hidden_layers": 2}
SHARED |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.08}
LAYERS = ["sliding_attention", "full_attention"]
CASES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128},
    "mistral": {"head_dim": 100, "sliding_window": 150, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3_moe": {"head_dim": 128, "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 96},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 32, "intermediate_size": 96, "layer_types": LAYERS},
    "qwen3_5_text": {"head_dim": 256, "full_attention_interval": 2, "linear_num_key_heads": 2},
    "gemma4_text": {"layer_types": LAYERS, "vocab_size_per_layer_input": VOCABULARY, "sliding_window": 128},
}


def reference_scores(model: Any, tokens: list[int]) -> list[float]:
    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        logprobs = model(ids).logits[0, :-1].double().log_softmax(-1)
    return list(logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist())


def save_random(loader: Any, name: str, folder: Path, **settings: Any) -> Any:
    """Saves a random model in bf16, and returns it in f32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(SHARED | CASES[name] | settings))
    model = loader.from_config(config, dtype=torch.bfloat16)
    # Gemma 4 doesn't scale its attention scores. With norm weights of one, each query would attend to a single key.
    for module in (module for path, module in model.named_modules() if path.endswith("q_norm") and "gemma4" in name):
        module.weight.data.fill_(0.125)
    model.save_pretrained(folder)
    random_model.write_tokenizer(folder, VOCABULARY)
    return loader.from_pretrained(folder, dtype=torch.float32)


def check_logprobs(name: str, folder: Path, tokens: list[int], crowd: int) -> None:
    wanted = reference_scores(save_random(transformers.AutoModelForCausalLM, name, folder), tokens)
    for flags, tolerance in (("--kv-cache-dtype f32", NATS), ("--precision fast", math.inf)):
        with serve(folder, f"{flags} {FLAGS}") as url:
            mean, worst = distance(score(url, tokens), wanted)
            print(f"{name} {flags}: mean {mean:.1e} nats, worst {worst:.1e}")
            assert worst < tolerance
            check_same_bits(url, tokens, crowd)


def check_head(folder: Path, tokens: list[int]) -> None:
    model = save_random(transformers.AutoModelForSequenceClassification, "llama", folder, num_labels=3)
    ids = torch.tensor([tokens])
    with torch.no_grad():
        states = model.base_model(ids).last_hidden_state[0]
        wanted = {"classify": model(ids).logits[0], "token_embed": states}
    with serve(folder, f"--kv-cache-dtype f32 {FLAGS}") as url:
        for task, values in wanted.items():
            body = {"input": tokens, "task": task, "use_activation": False}
            found = torch.tensor(json.loads(post(url, body, "/pooling"))["data"][0]["data"])
            mean, worst = distance(found.flatten().tolist(), values.flatten().tolist())
            print(f"a classifier's {task}: mean {mean:.1e}, worst {worst:.1e}")
            assert worst < NATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=700)
    parser.add_argument("--crowd", type=int, default=9, help="the other prompts in a batch")
    parser.add_argument("cases", nargs="*", default=[*CASES, "head"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"transformers {transformers.__version__}")
    random.seed(0)
    tokens = prompts(1, options.tokens)[0]
    with tempfile.TemporaryDirectory() as root:
        cases = {name: partial(check_logprobs, name, Path(root, name), tokens, options.crowd) for name in options.cases}
        if "head" in cases:
            cases["head"] = partial(check_head, Path(root, "head"), tokens)
        run_cases(cases)


if __name__ == "__main__":
    main()
