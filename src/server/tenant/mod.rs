//! Tenants: their API keys, their limits, and the accounting of their usage.

mod account;
mod activity;
mod file;
mod permit;
mod roster;
mod threads;

pub use account::{Refusal, SharedStanding, UsageReport};
pub use activity::Activity;
pub use file::{TenantSpec, TenantsError};
pub use permit::{AdmissionPermit, Tenant};
pub use roster::{Access, Tenants};
pub use threads::Job;
