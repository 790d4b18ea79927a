"""Writes a Llama checkpoint with random bf16 weights and a made-up tokenizer, with nothing but the standard library."""

import json
import random
import struct
from pathlib import Path

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "llama3-8b": (128256, 4096, 14336, 32, 32, 8),
    "llama3-8b-layer": (512, 4096, 14336, 1, 32, 8),
    "llama3-8b-depth": (512, 32, 48, 32, 2, 1),
    "tiny": (512, 32, 48, 1, 2, 1),
}
# Tensors are cut from one pool at random offsets, since Python would take an hour to draw them all.
POOL_VALUES = 1 << 20


def tensors(shape: str) -> dict[str, list[int]]:
    vocabulary, hidden, inner, layers, heads, kv_heads = SHAPES[shape]
    kv_width = hidden // heads * kv_heads
    of_layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [kv_width, hidden],
        "self_attn.v_proj": [kv_width, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    named = {f"model.layers.{layer}.{name}": size for layer in range(layers) for name, size in of_layer.items()}
    named |= {"model.embed_tokens": [vocabulary, hidden], "model.norm": [hidden], "lm_head": [vocabulary, hidden]}
    return {f"{name}.weight": size for name, size in named.items()}


def byte_count(size: list[int]) -> int:
    return 2 * size[0] * (size[1] if len(size) > 1 else 1)


def bf16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write_weights(path: Path, sizes: dict[str, list[int]]) -> None:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [end, end + byte_count(size)]}
        end += byte_count(size)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draws = random.Random(1)
    pool = b"".join(bf16(draws.gauss(0, 0.02)) for _ in range(POOL_VALUES))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in sizes.values():
            left = byte_count(size)
            while left:
                start = 2 * draws.randrange(POOL_VALUES // 2)
                left -= file.write(pool[start : start + left] if len(size) > 1 else bf16(1) * size[0])


def write_tokenizer(folder: Path, size: int) -> None:
    words = {f"▁w{number}": number for number in range(size)}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "▁w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": spaces, "decoder": spaces, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")


def write(folder: Path, shape: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "model.safetensors", tensors(shape))
    write_tokenizer(folder, SHAPES[shape][0])
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
    config |= {"rope_theta": 500000.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "eos_token_id": 1}
    # The config is written last, so that a folder that has one is complete.
    (folder / "config.json").write_text(json.dumps(config | dict(zip(SIZES, SHAPES[shape], strict=True))), "utf-8")
