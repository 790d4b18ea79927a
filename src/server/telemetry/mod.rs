//! Prometheus metrics. A quantity that vLLM exports has vLLM's name and labels; ours are `verirow_*`. No label value
//! comes from a request.

mod drafts;
mod queue;
mod registry;
mod requests;
mod server;
mod steps;
mod tenant_series;
mod tenants;
mod training;

use drafts::DraftMetrics;
use parking_lot::Mutex;
use queue::QueueMetrics;
use registry::Registry;
use requests::RequestMetrics;
pub use requests::{EndReason, Timeline};
use server::ServerMetrics;
use steps::StepMetrics;
use tenant_series::TenantSeries;
pub use tenant_series::TenantView;
pub use tenants::{Limit, Outcome, TenantMetrics};
use training::TrainingMetrics;

use crate::engine::TenantId;
use crate::{host, log_queue};

/// The settings that show in labels, or that decide which series exist.
pub struct MetricsSetup<'a> {
    pub model_name: &'a str,
    pub pages: usize,
    pub cache_tokens: usize,
    pub cache_dtype: crate::tensor::KvDtype,
    pub token_budget: usize,
    pub prefix_cache: bool,
    pub drafters: &'a [&'static str],
    pub max_draft_tokens: usize,
}

/// All the server's metrics. Every series is registered at startup, so `rate()` works from the first scrape.
pub struct Metrics {
    pub queue: QueueMetrics,
    pub requests: RequestMetrics,
    pub steps: StepMetrics,
    pub drafts: DraftMetrics,
    pub server: ServerMetrics,
    pub training: TrainingMetrics,
    registry: Registry,
    tenants: Mutex<TenantSeries>,
}

impl Metrics {
    pub fn new(setup: &MetricsSetup) -> Self {
        let registry = Registry::new(setup.model_name);
        Self {
            queue: QueueMetrics::new(&registry, setup),
            requests: RequestMetrics::new(&registry, setup.prefix_cache),
            steps: StepMetrics::new(&registry),
            drafts: DraftMetrics::new(&registry, setup),
            server: ServerMetrics::new(&registry),
            training: TrainingMetrics::new(&registry),
            registry,
            tenants: Mutex::default(),
        }
    }

    pub fn add_tenant(&self, id: TenantId, name: &str) -> TenantMetrics {
        self.tenants.lock().add(id, name, self.registry.sibling())
    }

    pub fn forget_tenant(&self, id: TenantId) {
        self.tenants.lock().remove(id);
    }

    pub fn render(&self, view: TenantView) -> String {
        if let Some(bytes) = host::resident_bytes() {
            self.server.resident_bytes.set(bytes as f64);
        }
        self.server.dropped_log_lines.absolute(log_queue::dropped_lines());
        let mut page = self.registry.handle().render();
        self.tenants.lock().render(view, &mut page);
        page
    }

    /// Folds histogram samples into their buckets. Without this call, the samples pile up while nobody scrapes.
    pub fn upkeep(&self) {
        self.registry.handle().run_upkeep();
        self.tenants.lock().upkeep();
    }
}
