//! The memory of requests. Whatever a request is about to take is first charged to its tenant, and all tenants' charges
//! together fit what the model leaves.

mod charge;
mod pool;

pub use charge::{Budget, Charge};
pub use pool::{Margin, MemoryMetrics, MemoryPool, Purpose, Shortage, TenantMemory};
