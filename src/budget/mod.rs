//! Accounts for the host memory that requests use. Memory is charged to a request's tenant before it is allocated, and
//! the charges of all tenants together must fit in the memory that the model leaves free.

mod charge;
mod pool;

pub use charge::{Budget, Charge};
pub use pool::{Margin, MemoryMetrics, MemoryPool, Purpose, Shortage, TenantMemory};
