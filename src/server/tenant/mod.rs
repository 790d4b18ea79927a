//! Who may call, and how much: keys, limits and each tenant's account.

mod account;
mod activity;
mod file;
mod permit;
mod roster;
mod threads;

pub use account::Refusal;
pub use activity::Activity;
pub use file::{TenantSpec, TenantsError};
pub use permit::{AdmissionPermit, Tenant};
pub use roster::{Access, Tenants};
pub use threads::Job;
