//! Who may call, and how much: keys, limits and each tenant's account.

mod account;
mod activity;
mod file;
mod roster;
mod threads;
mod ticket;

pub use account::Refusal;
pub use activity::Activity;
pub use file::{TenantSpec, TenantsError};
pub use roster::{Access, Tenants};
pub use threads::Job;
pub use ticket::{Tenant, Ticket};
