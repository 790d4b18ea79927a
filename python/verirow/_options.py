"""Turns `LLM`'s keyword arguments into the command line's flags."""

import os
import re
from collections.abc import Mapping
from typing import Any

from . import _native
from .errors import _invalid

# vLLM's arguments that only tune its speed, memory or logs, or that allow what we do anyway.
_WITHOUT_EFFECT = frozenset(
    {
        "async_scheduling",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_lora",
        "enable_sleep_mode",
        "enforce_eager",
        "gpu_memory_utilization",
        "limit_mm_per_prompt",
        "max_lora_rank",
        "max_num_seqs",
        "max_seq_len_to_capture",
        "scheduling_policy",
        "swap_space",
        "trust_remote_code",
        "use_tqdm_on_load",
    }
)

# vLLM's arguments that we can honour only with these values, or with `None`.
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "convert": ("auto", "none"),
    "data_parallel_size": (1,),
    "generation_config": ("auto", "vllm"),
    "hf_overrides": ({},),
    "load_format": ("auto", "safetensors"),
    "model_impl": ("auto",),
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate", "pooling"),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate", "embed", "classify"),
    "tensor_parallel_size": (1,),
    "tokenizer_mode": ("auto", "hf"),
}

# With these values, vLLM's arguments ask for what our flags of the same name do by default.
_AUTOMATIC = {"device": ("auto",), "kv_cache_dtype": ("auto",), "max_model_len": (-1, "auto")}
_HIGHEST_MAX_LOGPROBS = 1 << 24


def flags_of(arguments: Mapping[str, Any]) -> list[str]:
    """`arguments` has `model`, `revision` and any others. `None` stands for the default."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if "tokenizer" in given and _real_path(given.pop("tokenizer")) != _real_path(given.get("model")):
        raise _invalid("tokenizer", "must be the same as `model`, because the model's own tokenizer is used")
    if "tokenizer_revision" in given and given.pop("tokenizer_revision") != given.get("revision"):
        raise _invalid("tokenizer_revision", "must be the same as `revision`, because the model's tokenizer is used")
    _translate_vllm_arguments(given)

    may_stand_alone = {flag.replace("-", "_"): alone for flag, alone in _native.flags()}
    flags = []
    for name, value in given.items():
        if name in may_stand_alone:
            flags += _flag_words(name, value, may_stand_alone[name])
        elif name in _ONLY_VALUES:
            if value not in _ONLY_VALUES[name]:
                raise _invalid(name, f"must be {' or '.join(map(repr, _ONLY_VALUES[name]))}; got {value!r}")
        elif name not in _WITHOUT_EFFECT:
            raise TypeError(f"LLM() doesn't support `{name}`. Its own arguments are: {', '.join(may_stand_alone)}.")
    return flags


def with_argument_names(message: str) -> str:
    """Spells the flags in one of the engine's messages as keyword arguments."""
    known = {flag for flag, _ in _native.flags()}

    def respell(match: re.Match[str]) -> str:
        return match[1].replace("-", "_") if match[1] in known else match[0]

    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)", respell, message)


def check_dtype(dtype: Any, stated: str | None, options: Mapping[str, Any]) -> None:
    """Accepts `auto`, the checkpoint's `stated` type, which means the same in vLLM, and the type of our arithmetic."""
    name = str(dtype or "auto").removeprefix("torch.")
    name = {"half": "float16", "float": "float32"}.get(name, name)
    is_exact = options.get("precision") in (None, "exact") and options.get("quantization") is None
    if name in ("auto", stated) or (name == "float32" and is_exact and options.get("device") != "cuda"):
        return
    reason = "the weights keep their stored type, and `precision` and `quantization` choose the arithmetic"
    raise _invalid("dtype", f"can't be {name!r}: {reason}. Leave it out")


def _translate_vllm_arguments(given: dict[str, Any]) -> None:
    for name, automatic in _AUTOMATIC.items():
        if given.get(name) in automatic:
            del given[name]
    if given.get("max_logprobs") == -1:
        given["max_logprobs"] = _HIGHEST_MAX_LOGPROBS
    if "max_num_batched_tokens" in given:
        given.setdefault("max_batch_tokens", given.pop("max_num_batched_tokens"))
    if "enable_prefix_caching" in given:
        given.setdefault("no_prefix_cache", not given.pop("enable_prefix_caching"))


def _flag_words(name: str, value: Any, may_stand_alone: bool) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        if not may_stand_alone:
            raise _invalid(name, f"needs a value, and can't be {value}")
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [f"{flag}={key}={_text(item)}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={_text(value)}"]


def _real_path(value: Any) -> str:
    """Gives all spellings of one folder or Hub id the same form."""
    return os.path.realpath(_text(value))


def _text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
