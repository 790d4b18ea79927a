//! The recent replies of the tenants that were last active, in bounded memory.

use std::collections::HashMap;

use super::automaton::Automaton;
use crate::engine::draft::drafter::Owner;
use crate::engine::ids::TenantId;

/// Each tenant's replies are kept in two automata of this many tokens. Text can't be removed from an automaton, so when
/// the newer one is full, the older one is dropped whole.
const GENERATION_TOKENS: usize = 16_384;
const MAX_TENANTS: usize = 64;
/// This id separates two replies, and is no real token.
const BOUNDARY: u32 = u32::MAX;

/// Returns the most memory that the stored replies of this many `tenants` can take.
pub fn remembered_reply_bytes(tenants: usize) -> usize {
    const BYTES_PER_TOKEN: usize = 256;
    tenants.min(MAX_TENANTS) * 2 * GENERATION_TOKENS * BYTES_PER_TOKEN
}

/// Returns the automaton's symbol for a token. A tenant's cache scopes share its automata, but have no symbols in
/// common, so that one scope's text never matches another's.
pub fn symbol(owner: Owner, token: u32) -> u64 {
    owner.scope ^ u64::from(token)
}

pub fn token(owner: Owner, symbol: u64) -> Option<u32> {
    u32::try_from(owner.scope ^ symbol).ok().filter(|&token| token != BOUNDARY)
}

#[derive(Default)]
struct Store {
    /// The newer generation comes first.
    generations: [Automaton; 2],
    last_reply: u64,
}

#[derive(Default)]
pub struct Replies {
    stores: HashMap<TenantId, Store>,
    count: u64,
}

impl Replies {
    pub fn of(&self, owner: Owner) -> impl Iterator<Item = &Automaton> {
        self.stores.get(&owner.tenant).into_iter().flat_map(|store| &store.generations)
    }

    pub fn forget(&mut self, tenant: TenantId) {
        self.stores.remove(&tenant);
    }

    pub fn add(&mut self, owner: Owner, reply: &[u32]) {
        let store = self.stores.entry(owner.tenant).or_default();
        let reply = &reply[..reply.len().min(GENERATION_TOKENS)];
        if store.generations[0].end().length as usize + reply.len() > GENERATION_TOKENS {
            store.generations[1] = std::mem::take(&mut store.generations[0]);
        }
        for &token in reply.iter().chain([&BOUNDARY]) {
            store.generations[0].push(symbol(owner, token));
        }
        self.count += 1;
        store.last_reply = self.count;
        if self.stores.len() > MAX_TENANTS {
            let oldest = self.stores.values().map(|store| store.last_reply).min();
            self.stores.retain(|_, store| Some(store.last_reply) != oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_and_tenants_are_bounded() {
        let mut replies = Replies::default();
        let owner = |tenant| Owner { tenant: TenantId(tenant), scope: 0 };
        (0..50).for_each(|_| replies.add(owner(0), &[1; 1000]));
        let held: u32 = replies.of(owner(0)).map(|text| text.end().length).sum();
        assert!((GENERATION_TOKENS..=2 * GENERATION_TOKENS).contains(&(held as usize)));
        (1..=MAX_TENANTS as u32).for_each(|tenant| replies.add(owner(tenant), &[1, 2]));
        assert_eq!((replies.of(owner(0)).count(), replies.of(owner(1)).count()), (0, 2));
    }
}
