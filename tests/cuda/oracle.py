"""Compares the server with transformers in f32, on models with the head shapes of published ones. The checkpoints of
the other tests are too small to fill the kernels' tiles."""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import random_model
import torch
import transformers
from serving import check_same_bits, distance, prompts, score, serve

NATS = 1e-3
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


def check(name: str, folder: Path, tokens: list[int]) -> bool:
    config = transformers.AutoConfig.for_model(name, **(SHARED | CASES[name]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Gemma 4 doesn't scale its attention scores. With norm weights of one, each query would attend to a single key.
    for module in (module for path, module in model.named_modules() if path.endswith("q_norm") and "gemma4" in name):
        module.weight.data.fill_(0.125)
    model.save_pretrained(folder)
    random_model.write_tokenizer(folder, VOCABULARY)
    wanted = reference_scores(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    distances = []
    for flags in ("--kv-cache-dtype f32", "--precision fast"):
        with serve(folder, f"{flags} --max-model-len 2048 --kv-cache-tokens 32768 --no-prefix-cache") as url:
            distances.append(distance(score(url, tokens), wanted))
            check_same_bits(url, tokens, crowd=9)
        print(f"{name} {flags}: the same bits; mean {distances[-1][0]:.1e} nats, worst {distances[-1][1]:.1e}")
    return distances[0][1] < NATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=700)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    random.seed(0)
    failed = []
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            failed += [] if check(name, Path(folder), prompts(1, options.tokens)[0]) else [name]
    sys.exit(f"further than {NATS} nats: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
