//! Entry points for the targets in `fuzz/`. They exist only in a build for fuzzing.

use std::path::Path;

use crate::api::{self, Limits, Service};
use crate::backend::CpuBackend;
use crate::checkpoint::Gguf;
use crate::kernels::Isa;
use crate::model::{self, LoadOptions};
use crate::tenant::TenantSpec;

/// Returns a function that parses a body as every route would for this model.
pub fn request_parser(folder: &Path) -> impl Fn(&[u8]) + Send + Sync + use<> {
    let backend = CpuBackend::new(Isa::best(), 1).expect("a back end");
    let model::Loaded { card, .. } =
        model::load(&folder.to_string_lossy(), backend, LoadOptions::default()).expect("a model");
    let limits = Limits {
        max_logprobs: 1024,
        max_logprob_cells: 100_000,
        return_sampling_mask: true,
        allow_control_tokens: false,
    };
    let service = Service::new(card, "tiny".to_owned(), limits);
    move |bytes| api::fuzzing::parse_on_every_route(&service, bytes)
}

/// Reads `bytes` as each kind of file that configures a server.
pub fn parse_settings(bytes: &[u8]) {
    if let Ok(tenants) = TenantSpec::parse_file(bytes) {
        assert!(tenants.iter().all(|tenant| !tenant.keys.is_empty() && tenant.policy.weight > 0.0));
    }
    Gguf::parse(bytes).ok();
    if let Ok(json) = serde_json::from_slice(bytes) {
        model::ModelConfig::from_json(&json).ok();
    }
}
