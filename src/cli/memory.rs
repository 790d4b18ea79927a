//! Works out how much memory the loaded model leaves for requests.

use crate::cli::compute::Device;
use crate::engine::ModelInfo;
use crate::host;

/// Activations, the samplers' rows, the grammar compiler's tables and the threads' stacks take up to this much.
const FIXED_BYTES: usize = 48 << 20;
/// Requests get this share of what is left. The rest is for memory that the allocator keeps after it was freed.
const USABLE_SHARE: f64 = 0.75;
/// Requests get at least this much. The KV cache takes memory only as it fills, so a server whose full cache would
/// leave nothing can still answer ordinary requests.
const LEAST_BYTES: usize = 64 << 20;

/// Call this once the model is loaded and before its first step, when the process holds the weights and little else.
pub fn bytes_for_requests(info: &ModelInfo, device: Device, token_budget: usize) -> usize {
    let logits = token_budget * info.tokenizer.bytes().vocabulary() * size_of::<f32>();
    let model_bytes = if device == Device::Cpu { info.cache_bytes + info.reserved_bytes + logits } else { 0 };
    let to_come = FIXED_BYTES + info.remembered_bytes + model_bytes;
    let left = host::memory_limit().saturating_sub(host::resident_bytes().unwrap_or(0) + to_come);
    let bytes = (left as f64 * USABLE_SHARE) as usize;
    if bytes < LEAST_BYTES {
        tracing::warn!(
            "a full KV cache would leave too little memory for requests; lower --kv-cache-tokens or --max-batch-tokens"
        );
    }
    bytes.max(LEAST_BYTES)
}
