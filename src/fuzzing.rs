//! Entry points for the targets in `tests/fuzz`. They exist only in a build for fuzzing.

use std::path::Path;
use std::sync::Arc;

use crate::api::{self, Limits, Service};
use crate::backend::{AnyBackend, CpuBackend, Isa};
use crate::engine::{EngineBuilder, LoadOptions};
use crate::model;
use crate::server::TenantSpec;

/// Returns a function that parses a body as every route would for this model.
pub fn request_parser(folder: &Path) -> impl Fn(&[u8]) + Send + Sync + use<> {
    let backend = AnyBackend::Cpu(Box::new(CpuBackend::new(Isa::best(), 1).expect("a back end")));
    let info = EngineBuilder::load(&folder.to_string_lossy(), backend, LoadOptions::default()).expect("a model").info;
    let limits = Limits {
        max_logprobs: 1024,
        max_logprob_cells: 100_000,
        logprobs_mode: None,
        return_sampling_mask: true,
        return_tokens_as_token_ids: false,
        force_include_usage: false,
        routed_experts_form: None,
        allow_control_tokens: false,
    };
    let service = Arc::new(Service::new(info, "tiny".to_owned(), limits));
    move |bytes| api::parse_on_every_route(&service, bytes)
}

/// Reads `bytes` as each kind of file that configures a server.
pub fn parse_settings(bytes: &[u8]) {
    if let Some(tenants) = TenantSpec::parse_file(bytes) {
        assert!(tenants.iter().all(|tenant| !tenant.keys.is_empty() && tenant.policy.weight > 0.0));
    }
    model::read_as_every_family(bytes);
}
