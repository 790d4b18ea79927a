"""A tiny model that repeats its prompt, so that a test can choose each token of a reply."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from template_harness import copy_of_model

# Each token that the model writes is the one that stands this many positions before it.
DISTANCE = 768
HIDDEN, HEAD, VOCABULARY, BITS, THETA = 32, 64, 320, 9, 10_000.0


def save_echo_model(parent: Path, template: str, special: list[str], plain: list[str]) -> Path:
    """Saves the model with further tokens. Its one head attends to one distance, and copies the bits of that id."""
    folder = copy_of_model(parent, template)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, special=text in special, normalized=False) for text in special + plain]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    # A hidden state has a constant, then the bits of its own token, and then those of the token that it has copied.
    own, copied = slice(1, 1 + BITS), slice(1 + BITS, 1 + 2 * BITS)
    bits = (np.arange(VOCABULARY)[:, None] >> np.arange(BITS) & 1) * 2 - 1
    embedding, head = np.zeros((2, VOCABULARY, HIDDEN))
    embedding[:, 0], embedding[:, own], head[:, copied] = 1, bits, bits
    query, key, value = np.zeros((3, HEAD, HIDDEN))
    # The key begins ahead of the query by the angles that RoPE turns over the distance.
    angles = (DISTANCE - 1) * THETA ** -(np.arange(0, HEAD, 2) / HEAD)
    query[: HEAD // 2, 0], key[:, 0] = 64, np.concatenate([np.cos(angles), np.sin(angles)])
    output = np.zeros((HIDDEN, HEAD))
    value[:BITS, own] = output[copied, :BITS] = np.eye(BITS)
    layer = {
        **{f"self_attn.{name}_proj": matrix for name, matrix in zip("qkvo", [query, key, value, output], strict=True)},
        **{f"mlp.{name}_proj": np.zeros((HIDDEN, HIDDEN)) for name in ["gate", "up", "down"]},
        **{f"{name}_layernorm": np.ones(HIDDEN) for name in ["input", "post_attention"]},
    }
    tensors = {"model.embed_tokens": embedding, "model.norm": np.ones(HIDDEN), "lm_head": head}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    save_file({f"{name}.weight": tensor.astype("f4") for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "head_dim": HEAD, "vocab_size": VOCABULARY}
    config |= {"rope_theta": THETA, "max_position_embeddings": 16384, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
