//! Who may call, and how much: keys, limits and each tenant's account.

mod account;
mod file;
mod roster;
mod ticket;

pub use account::Refusal;
pub use file::{TenantSpec, TenantsError};
pub use roster::Tenants;
pub use ticket::{Tenant, Ticket};
