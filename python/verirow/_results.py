"""Builds outputs from the records that `src/library/results.rs` makes."""

from collections.abc import Callable
from typing import Any

from .logprobs import LogprobArrays
from .lora.request import LoRARequest
from .outputs import CompletionOutput, RequestOutput, _LazyLogprobs
from .sampling_params import SamplingParams

Record = dict[str, Any]


def prompt_attributes(record: Record, request_number: int) -> dict[str, Any]:
    """Returns the attributes that generating and pooling outputs share."""
    return {
        "request_id": str(request_number),
        "ids": record["prompt_token_ids"],
        "num_cached_tokens": record["num_cached_tokens"],
        "system_fingerprint": record["system_fingerprint"],
    }


def request_output(
    record: Record,
    request_number: int,
    prompt: str | None,
    params: SamplingParams,
    lora_request: LoRARequest | None,
    label: Callable[[int], str],
) -> RequestOutput:
    def lazy(arrays: Record | None) -> _LazyLogprobs | None:
        if arrays is None:
            return None
        return _LazyLogprobs(LogprobArrays(**arrays), label if params.detokenize else None)

    completions = [
        CompletionOutput(
            index=index,
            text=completion["text"] if params.detokenize else "",
            ids=completion["token_ids"],
            finish_reason=completion["finish_reason"],
            stop_reason=completion["stop_reason"],
            seed=completion["seed"],
            routed_experts=completion["routed_experts"],
            lora_request=lora_request,
            lazy_logprobs=lazy(completion["logprobs"]),
        )
        for index, completion in enumerate(record["outputs"])
    ]
    has_position_ids = params.prompt_logprob_token_ids is not None
    output = RequestOutput(
        **prompt_attributes(record, request_number),
        prompt=prompt,
        outputs=completions,
        prompt_token_id_logprobs=record["prompt_token_id_logprobs"] if has_position_ids else None,
        lora_request=lora_request,
    )
    output._prompt_logprobs = lazy(record["prompt_logprobs"])
    return output
