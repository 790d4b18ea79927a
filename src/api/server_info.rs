//! `GET /server_info` and `GET /version`. They return the parts of vLLM's replies that trainers check.

use serde_json::{Value, json};

use super::service::Service;
use crate::sampling::LogprobMode;

/// The vLLM release whose API we follow. The reported `version` begins with it, because clients compare that version
/// with vLLM's releases to learn which fields they can use.
const VLLM_API: &str = "0.35.0";

pub fn version() -> Value {
    let own = env!("CARGO_PKG_VERSION");
    json!({"version": format!("{VLLM_API}+verirow.{own}"), "verirow_version": own})
}

pub fn settings(Service { limits, model_name, info, .. }: &Service) -> Value {
    // Without `--logprobs-mode`, the default differs between routes. The reply then says "raw", so that a client
    // doesn't expect processed logprobs from every route.
    let mode = if limits.logprobs_mode == Some(LogprobMode::Processed) { "processed_logprobs" } else { "raw_logprobs" };
    json!({"vllm_config": {
        "model_config": {
            "model": info.source,
            "served_model_name": model_name,
            // This is the type of the activations, whatever the weights are stored as.
            "dtype": "torch.float32",
            "quantization": info.precision.quantization.map(|quantization| quantization.name()),
            "max_model_len": info.capacity.max_model_len,
            "max_logprobs": limits.max_logprobs,
            "logprobs_mode": mode,
            "return_sampling_mask": limits.return_sampling_mask && limits.logprobs_mode != Some(LogprobMode::Raw),
            "enable_return_routed_experts": limits.routed_experts_form.is_some(),
        },
        "lora_config": info.adapters.limits.map(|limits| json!({"max_lora_rank": limits.rank, "max_loras": limits.count})),
        "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1},
        "weight_transfer_config": null,
    }})
}
