"""The models that are tried. A case's name is its key in the recordings, so cases are added and never changed."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from checkpoints import FAMILIES, GGUFS, GONE, Variants, changed, read_tensors, widened

# A model, and then flags.
Case = tuple[Path | str, ...]

NAMES = ["llama3", "mistral", "qwen2", "qwen3", "smollm3"]
QUANTIZED = ["gpt_oss-mxfp4"]
GGUF_NAMES = ["llama-rope-freqs", "llama-window", "llama-k-quants", "qwen2", "qwen3", "smollm3"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
DATED_TEMPLATE = "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}"

CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("llama3", {"attention_bias": False}),
    ("llama3", {"attention_bias": None, "rope_scaling": None, "rope_theta": GONE, "rms_norm_eps": 1e-5}),
    ("llama3", {"rope_scaling": {"rope_type": "linear", "factor": 3}, "rope_theta": 500000}),
    ("llama3", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64, "rope_theta": 700}}),
    ("llama3", {"rope_parameters": {"rope_theta": 700.5, "partial_rotary_factor": 1.0}}),
    ("llama3", {"rope_scaling": {"rope_type": "default", "type": "linear", "factor": 2}, "rope_parameters": None}),
    ("llama3", {"sliding_window": 5, "use_sliding_window": True, "no_rope_layers": [0, 0, 0], "head_dim": None}),
    ("llama3", {"architectures": ["LlamaForCausalLM"], "hidden_act": "silu", "mlp_bias": False, "is_causal": True}),
    ("llama3", {"partial_rotary_factor": 1, "quantization_config": None, "rope_interleaved": False, "new": [1]}),
    ("llama3", {"num_hidden_layers": 2, "max_position_embeddings": 100, "architectures": []}),
    ("llama3", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    ("mistral", {"sliding_window": None, "attention_bias": True, "architectures": ["MistralForCausalLM"]}),
    ("mistral", {"sliding_window": GONE}),
    ("mistral", {"layer_types": [SLIDING, FULL, SLIDING], "use_sliding_window": False}),
    ("mistral", {"tie_word_embeddings": True}),
    ("qwen2", {"use_sliding_window": False, "attention_bias": True, "architectures": ["Qwen2ForCausalLM"]}),
    ("qwen2", {"max_window_layers": 0, "attention_bias": False}),
    ("qwen2", {"max_window_layers": GONE}),
    ("qwen2", {"sliding_window": GONE}),
    ("qwen2", {"layer_types": [SLIDING, FULL, FULL, FULL]}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ("qwen3", {"sliding_window": 9, "layer_types": [FULL] * 3, "architectures": ["Qwen3ForCausalLM"]}),
    ("qwen3", {"tie_word_embeddings": True, "rms_norm_eps": 0.01, "rope_parameters": GONE}),
    ("smollm3", {"no_rope_layer_interval": GONE, "rope_theta": GONE, "architectures": ["SmolLM3ForCausalLM"]}),
    ("smollm3", {"no_rope_layers": [0, 1, 1]}),
    ("smollm3", {"no_rope_layers": [True, True, False], "use_sliding_window": True}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 6}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 6, "layer_types": [SLIDING, FULL, FULL]}),
]

GENERATION_CONFIGS: list[dict[str, Any]] = [
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1},
    {"temperature": 0, "top_k": -1, "top_p": 1, "eos_token_id": 3},
    {"temperature": None, "top_k": 0, "do_sample": False, "max_new_tokens": 1, "eos_token_id": [3, 9999, 2]},
    {"eos_token_id": GONE},
]

GGUF_METADATA: list[tuple[str, dict[str, Any]]] = [
    ("llama-window", {"llama.attention.sliding_window": 0, "llama.rope.scaling.type": "none"}),
    ("llama-window", {"llama.rope.scaling.type": GONE, "tokenizer.ggml.add_space_prefix": False}),
    (
        "llama-window",
        {"llama.rope.scaling.type": GONE, "llama.rope.scaling.factor": GONE, "llama.rope.scale_linear": 4.0},
    ),
    (
        "llama-window",
        {"llama.rope.freq_base": GONE, "llama.attention.key_length": GONE, "llama.rope.dimension_count": 8},
    ),
    (
        "llama-rope-freqs",
        {"tokenizer.ggml.add_bos_token": GONE, "tokenizer.chat_template": "{{ messages[0].content }}"},
    ),
    ("llama-rope-freqs", {"tokenizer.ggml.pre": "smaug-bpe", "tokenizer.ggml.add_bos_token": GONE}),
    ("qwen2", {"tokenizer.ggml.pre": "deepseek-r1-qwen", "tokenizer.ggml.add_eos_token": True}),
    ("qwen2", {"tokenizer.ggml.eot_token_id": 3, "tokenizer.chat_template": GONE, "qwen2.attention.causal": True}),
    ("qwen3", {f"general.sampling.{key}": value for key, value in [("temp", 0.6), ("top_k", 20), ("top_p", 0.95)]}),
    ("qwen3", {"general.sampling.min_p": 0.05, "general.sampling.penalty_repeat": 1.1, "split.count": 1}),
]


def label(base: str, changes: dict[str, Any]) -> str:
    return f"{base} with " + json.dumps(changes, default=lambda _: "(gone)").replace('"', "")


def families(variants: Variants) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for folder in sorted(path for path in FAMILIES.iterdir() if path.is_dir()):
        cases[folder.name] = (folder,)
        cases[f"{folder.name} with an adapter"] = (variants.adapter(folder.name),)
        cases[f"{folder.name} --precision fast"] = (folder, "--precision", "fast")
        if folder.name not in QUANTIZED:
            cases[f"{folder.name} --quantization q8_0"] = (folder, "--quantization", "q8_0")
    return cases


def precisions() -> dict[str, Case]:
    flags = ["--quantization q4_0", "--kv-cache-dtype f16"]
    cases = {f"{name} {flag}": (FAMILIES / name, *flag.split()) for name in NAMES for flag in flags}
    cases |= {f"{name}.gguf": (GGUFS / f"{name}.gguf",) for name in GGUF_NAMES}
    others = [
        (FAMILIES / "qwen3", "--quantization q4_0 --kv-cache-dtype f16"),
        (FAMILIES / "qwen3", "--cpu-kernels portable --max-batch-tokens 5 --no-prefix-cache --max-model-len 80"),
        (GGUFS / "qwen2.gguf", "--quantization q8_0"),
        (GGUFS / "llama-k-quants.gguf", "--kv-cache-dtype f16 --cpu-kernels portable"),
    ]
    return cases | {f"{model.name} {flags}": (model, *flags.split()) for model, flags in others}


def weights(variants: Variants) -> dict[str, Case]:
    llama, qwen2, qwen3 = (read_tensors(name) for name in ("llama3", "qwen2", "qwen3"))
    f32 = {name: widened(values) for name, values in qwen2.items()}
    f16 = {name: values.astype(np.float16) for name, values in f32.items()}
    mixed = {name: [qwen2, f16, f32][index % 3][name] for index, name in enumerate(qwen2)}
    biases = {
        f"model.layers.{layer}.self_attn.{part}_proj.bias": qwen3[EMBEDDING].ravel()[100 * layer :][:width]
        for layer in range(3)
        for part, width in [("q", 64), ("k", 32), ("v", 32), ("o", 32)]
    }
    renamed = changed(llama, {EMBEDDING: GONE, HEAD: llama[EMBEDDING]})
    untied = llama | {HEAD: llama[EMBEDDING][::-1]}
    with_spare = llama | {"steps": np.zeros(2, np.int32)}
    return {
        "qwen2 in f32": (variants.with_tensors("qwen2", f32),),
        "qwen2 in f32, to q8_0": (variants.with_tensors("qwen2", f32), "--quantization", "q8_0"),
        "qwen2 in f16": (variants.with_tensors("qwen2", f16),),
        "qwen2 in f16, to q4_0": (variants.with_tensors("qwen2", f16), "--quantization", "q4_0"),
        "qwen2 in mixed types": (variants.with_tensors("qwen2", mixed),),
        "qwen2 in shards": (variants.sharded("qwen2"),),
        "qwen3 with biases": (variants.with_tensors("qwen3", qwen3 | biases, attention_bias=True),),
        "llama3 tied under the head's name": (variants.with_tensors("llama3", renamed),),
        "llama3 untied": (variants.with_tensors("llama3", untied, tie_word_embeddings=False),),
        "llama3 with a spare tensor": (variants.with_tensors("llama3", with_spare), "--allow-unused-weights"),
        "qwen2.gguf tied": (variants.gguf("qwen2", {}, {"output.weight": GONE}),),
    }


def side_files(variants: Variants) -> dict[str, Case]:
    source = FAMILIES / "llama3"
    template = (source / "chat_template.jinja").read_text("utf-8")
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
    from_windows = {
        name: "\ufeff" + (source / name).read_text("utf-8").replace("\n", "\r\n")
        for name in ("config.json", "tokenizer.json", "generation_config.json", "chat_template.jinja")
    }
    untemplated = {"chat_template.jinja": GONE}
    files = {
        "no generation config": {"generation_config.json": GONE},
        "no tokenizer config": {"tokenizer_config.json": GONE},
        "no template": untemplated,
        "the template in the tokenizer config": untemplated | {"tokenizer_config.json": {"chat_template": template}},
        "named templates": untemplated | {"tokenizer_config.json": {"chat_template": named}},
        "a map of special tokens": {"special_tokens_map.json": {"bos_token": "</s>", "pad_token": "<unk>"}},
        "files saved on Windows": from_windows,
    }
    cases = {f"llama3 with {name}": (variants.folder("llama3", changes),) for name, changes in files.items()}
    dated = variants.folder("llama3", {"chat_template.jinja": DATED_TEMPLATE})
    return cases | {
        "llama3 with a dated template": (dated, "--template-date", "2025-02-03"),
        "llama3 with an unused date": (source, "--template-date", "2025-02-03"),
    }


def served(variants: Variants) -> dict[str, Case]:
    cases = families(variants) | precisions() | weights(variants) | side_files(variants)
    for family, changes in CONFIGS:
        # Some of these settings leave a tensor unread.
        cases[label(family, changes)] = (variants.folder(family, **changes), "--allow-unused-weights")
    cases |= {label(f"{name}.gguf", changes): (variants.gguf(name, changes),) for name, changes in GGUF_METADATA}
    for changes in GENERATION_CONFIGS:
        cases[label("generation config", changes)] = (variants.folder("llama3", {"generation_config.json": changes}),)
    return cases
