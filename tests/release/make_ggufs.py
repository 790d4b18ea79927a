"""Made the files in gguf/. Recordings depend on their bytes, so this writes only those that are missing.

PYTHONPATH=tests/clients target/clients-venv/bin/python -B tests/release/make_ggufs.py
"""

import gguf
import numpy as np
from checkpoints import FAMILIES, GGUFS
from gguf import GGMLQuantizationType as Type
from gguf_writer import Encoder, Tensors, read_tensors, write

K_SCALES = {Type.Q4_K: [2e-4, 15e-4], Type.Q5_K: [1e-4, 15e-4], Type.Q6_K: [4e-5]}
generator = np.random.default_rng(1)


def encoder(usual: Type, **by_name: Type) -> Encoder:
    def encode(name: str, values: np.ndarray) -> tuple[Type, np.ndarray]:
        kind = by_name.get(name.split(".")[-2], usual)
        size, stored = gguf.GGML_QUANT_SIZES[kind]
        if kind not in K_SCALES:
            kind = Type.F16 if values.shape[1] % size else kind
            return kind, gguf.quantize(values, kind)
        # The package can't make K-quants, so these are random bytes with small scales.
        blocks = generator.integers(0, 256, (values.size // size, stored), np.uint8)
        blocks.view(np.float16)[:, slice(-1, None) if kind == Type.Q6_K else slice(2)] = K_SCALES[kind]
        return kind, blocks.reshape(len(values), -1)

    return encode


def with_layers(family: str, count: int) -> Tensors:
    """The first layers of a family, repeated if it has too few."""
    tensors = read_tensors(FAMILIES / family)
    kept = {name: values for name, values in tensors.items() if ".layers." not in name}
    for layer in range(count):
        source = f".layers.{layer % 3}."
        kept |= {name.replace(source, f".layers.{layer}."): tensors[name] for name in tensors if source in name}
    return kept


def make(name: str, family: str, layers: int, pre: str | None, encode: Encoder, **changes: object) -> None:
    tensors = changes.pop("tensors", None) or with_layers(family, layers)
    if not (path := GGUFS / f"{name}.gguf").exists():
        write(path, FAMILIES / family, pre, encode, tensors, num_hidden_layers=layers, **changes)


def wide_tensors() -> Tensors:
    """One layer with 256 columns, as K-quants need, and as few rows as it can have."""
    shapes = {"q_proj": (32, 256), "k_proj": (16, 256), "v_proj": (16, 256), "o_proj": (256, 32)}
    shapes |= {"gate_proj": (32, 256), "up_proj": (32, 256), "down_proj": (256, 32), "embed_tokens": (267, 256)}

    def values(name: str) -> np.ndarray:
        shape = shapes.get(name.split(".")[-2])
        return (generator.normal(0, 0.2, shape) if shape else generator.normal(1, 0.1, 256)).astype(np.float32)

    return {name: values(name) for name in sorted(with_layers("smollm3", 1))}


if __name__ == "__main__":
    make("llama-rope-freqs", "llama3", 2, "llama-bpe", encoder(Type.Q8_0))
    make("llama-window", "mistral", 2, None, encoder(Type.Q4_0, output=Type.Q8_0))
    make("qwen2", "qwen2", 1, "qwen2", encoder(Type.F16, attn_k=Type.F32, ffn_up=Type.BF16, output=Type.BF16))
    make("qwen3", "qwen3", 1, "qwen2", encoder(Type.Q5_0, attn_q=Type.Q4_1, attn_v=Type.Q5_1, ffn_up=Type.Q8_0))
    # Only its fourth layer has no rotation.
    make("smollm3", "smollm3", 4, "smollm", encoder(Type.Q4_0, token_embd=Type.Q8_0))
    k_quants = encoder(Type.Q4_K, attn_k=Type.Q5_K, attn_v=Type.Q6_K, attn_output=Type.Q5_1, ffn_down=Type.Q8_0)
    sizes = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 32, "head_dim": 8}
    make("llama-k-quants", "smollm3", 1, "gpt-2", k_quants, tensors=wide_tensors(), **sizes)
