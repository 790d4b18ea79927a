"""Writes a checkpoint as GGUF with llama.cpp's own Python package, by its converter's conventions."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from gguf import GGMLQuantizationType as Type

Tensors = dict[str, np.ndarray]
# From a tensor's GGUF name and values to its type and stored form.
Encoder = Callable[[str, np.ndarray], tuple[Type, np.ndarray]]
ARCHITECTURES = {"mistral": "llama"}


def read_tensors(folder: Path) -> Tensors:
    tensors = {}
    for name, view in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        data = np.frombuffer(view["data"], np.uint8)
        tensors[name] = gguf.dequantize(data, Type[view["dtype"]]).reshape(view["shape"])
    return tensors


def all_as(kind: Type) -> Encoder:
    return lambda _, values: (kind, gguf.quantize(values, kind))


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int, pre: str | None) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        tokens[token["id"]] = (token["content"], kind)
    listed = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)]
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([gguf.TokenType.BYTE if text.startswith("<0x") else kind for text, kind in listed])
    writer.add_tokenizer_model("gpt2" if pre else "llama")
    if pre:
        writer.add_tokenizer_pre(pre)
    else:
        writer.add_token_scores([-float(index) for index in range(size)])
    gguf.SpecialVocab(folder, load_merges=bool(pre)).add_to_gguf(writer, quiet=True)


def add_rope(writer: gguf.GGUFWriter, config: dict[str, Any], head: int) -> None:
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = scaling.get("rope_theta", config["rope_theta"])
    writer.add_rope_freq_base(theta)
    if scaling.get("type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling["factor"])
    elif scaling.get("rope_type") == "llama3":
        turns = scaling["original_max_position_embeddings"] / (2 * np.pi * theta ** (np.arange(0, head, 2) / head))
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        writer.add_tensor("rope_freqs.weight", (1 / (kept + (1 - kept) / scaling["factor"])).astype(np.float32))


def write(
    path: Path, folder: Path, pre: str | None, encode: Encoder, tensors: Tensors | None = None, **changes: object
) -> str:
    config = json.loads((folder / "config.json").read_text()) | changes
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5 if architecture == "olmo2" else 1e-6))
    if config["model_type"] == "mistral":
        writer.add_sliding_window(config["sliding_window"])
    add_rope(writer, config, head)
    add_vocabulary(writer, folder, config["vocab_size"], pre)

    tensor_set = gguf.MODEL_ARCH.OLMO2 if architecture == "olmo2" else gguf.MODEL_ARCH.QWEN3
    names = gguf.get_tensor_name_map(tensor_set, config["num_hidden_layers"])
    for name, values in (tensors or read_tensors(folder)).items():
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            order = np.arange(len(values)).reshape(-1, 2, head // 2).transpose(0, 2, 1)
            values = values[order.ravel()]
        name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        kind, stored = encode(name, values) if values.ndim == 2 else (Type.F32, values)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
