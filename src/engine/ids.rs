//! The ids by which the parts of the engine refer to sequences and tenants.

/// Names one choice of one request. Ids rise with arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub u64);

impl SequenceId {
    /// Returns the id of a request's choice, given that of its first. A request's choices have consecutive ids.
    pub fn of_choice(self, choice: usize) -> Self {
        Self(self.0 + choice as u64)
    }
}

/// Names a tenant. Tenants get fair shares of each step, and never share what is cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TenantId(pub u32);
