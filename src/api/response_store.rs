//! Each tenant's latest responses, for `previous_response_id` and `item_reference`.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use dashmap::DashMap;

use super::error::{ApiError, ErrorKind, shown};
use crate::budget::{Budget, Charge, Purpose};
use crate::engine::TenantId;

const MAX_RESPONSES: usize = 4096;
const ENTRY_BYTES: usize = 512;
/// A part takes this much besides its JSON, with its name.
const PART_BYTES: usize = 192;

/// A response is stored in parts, so that reading one costs no more than its own size. Each is JSON.
#[derive(Clone, Copy)]
pub enum ResponsePart<'a> {
    /// The response itself, without its logprobs.
    Response,
    /// The conversation up to the response's end, as [`Messages`](crate::chat::Messages).
    Messages,
    /// The list of the tools that the conversation has loaded.
    LoadedTools,
    /// The output item with this id.
    Item(&'a str),
}

impl ResponsePart<'_> {
    /// These names are part of the format in a shared store.
    pub fn name(self) -> String {
        match self {
            Self::Response => "response".to_owned(),
            Self::Messages => "messages".to_owned(),
            Self::LoadedTools => "loaded_tools".to_owned(),
            Self::Item(id) => format!("item:{id}"),
        }
    }
}

pub struct StoredResponse {
    pub id: String,
    /// Each part has its [`ResponsePart::name`].
    pub parts: Vec<(String, Bytes)>,
}

impl StoredResponse {
    pub fn bytes(&self) -> usize {
        ENTRY_BYTES + self.parts.iter().map(|(_, json)| PART_BYTES + json.len()).sum::<usize>()
    }
}

/// The most that a tenant may have stored. Its oldest responses make room for a new one.
#[derive(Clone, Copy)]
pub struct StoreCap {
    pub responses: usize,
    pub bytes: usize,
}

/// A store outside this process. Its methods block, and fail if the store can't answer.
pub trait SharedResponses: Send + Sync {
    fn insert(&self, tenant: TenantId, response: &StoredResponse, cap: StoreCap) -> Result<(), ApiError>;
    fn read(&self, tenant: TenantId, id: &str, part: ResponsePart) -> Result<Option<Bytes>, ApiError>;
    /// Returns false if there is no such response.
    fn remove(&self, tenant: TenantId, id: &str) -> Result<bool, ApiError>;
}

pub enum ResponseStore {
    /// Each tenant's responses, from oldest to newest, each with the charge for its memory.
    Local(DashMap<TenantId, VecDeque<(StoredResponse, Charge)>>),
    Shared(Arc<dyn SharedResponses>),
    /// This is for requests that can't know each other's ids. It drops each response at once, but accepts the same ones
    /// as any store, so that a reply's `store` is what the server would give.
    KeepingNone,
}

impl Default for ResponseStore {
    fn default() -> Self {
        Self::Local(DashMap::new())
    }
}

fn not_found(id: &str) -> ApiError {
    let message = format!("There is no stored response {}. Only a tenant's latest are kept.", shown(&id.into()));
    ApiError::new(ErrorKind::NotFound, message).with_code("previous_response_not_found")
}

impl ResponseStore {
    /// Returns false if the response is larger than the tenant's whole store, or if a shared store can't take it.
    pub(super) fn insert(&self, budget: &Budget, response: StoredResponse) -> bool {
        let cap = StoreCap { responses: MAX_RESPONSES, bytes: budget.response_store_limit() };
        let bytes = response.bytes();
        if bytes > cap.bytes {
            return false;
        }
        let tenants = match self {
            Self::Local(tenants) => tenants,
            Self::Shared(store) => return store.insert(budget.tenant(), &response, cap).is_ok(),
            Self::KeepingNone => return true,
        };
        let mut latest = tenants.entry(budget.tenant()).or_default();
        let mut total = bytes + latest.iter().map(|(_, charge)| charge.bytes()).sum::<usize>();
        while total > cap.bytes || latest.len() >= cap.responses {
            total -= latest.pop_front().map_or(0, |(_, charge)| charge.bytes());
        }
        let mut charge = budget.of_same_tenant().empty_charge(Purpose::Work);
        // The store has its own limit, so the charge is forced. A temporary shortage must not lose the response.
        charge.force_to(bytes);
        latest.push_back((response, charge));
        true
    }

    pub(super) fn forget_tenant(&self, tenant: TenantId) {
        if let Self::Local(tenants) = self {
            tenants.remove(&tenant);
        }
    }

    fn find(&self, tenant: TenantId, id: &str, part: ResponsePart) -> Result<Option<Bytes>, ApiError> {
        match self {
            Self::Local(tenants) => Ok(tenants.get(&tenant).and_then(|latest| {
                let (response, _) = latest.iter().rfind(|(response, _)| response.id == id)?;
                let wanted = part.name();
                response.parts.iter().find(|(name, _)| *name == wanted).map(|(_, json)| json.clone())
            })),
            Self::Shared(store) => store.read(tenant, id, part),
            Self::KeepingNone => Ok(None),
        }
    }

    pub fn read(&self, tenant: TenantId, id: &str, part: ResponsePart) -> Result<Bytes, ApiError> {
        self.find(tenant, id, part)?.ok_or_else(|| match part {
            ResponsePart::Item(item) => {
                let message = format!(
                    "There is no stored item {}. Only the output items of a tenant's latest responses are kept. Send \
                     the item itself.",
                    shown(&item.into())
                );
                ApiError::new(ErrorKind::NotFound, message).with_code("item_not_found")
            }
            _ => not_found(id),
        })
    }

    pub fn remove(&self, tenant: TenantId, id: &str) -> Result<(), ApiError> {
        let was_stored = match self {
            Self::Local(tenants) => tenants.get_mut(&tenant).is_some_and(|mut latest| {
                let index = latest.iter().position(|(response, _)| response.id == id);
                index.and_then(|index| latest.remove(index)).is_some()
            }),
            Self::Shared(store) => store.remove(tenant, id)?,
            Self::KeepingNone => false,
        };
        if was_stored { Ok(()) } else { Err(not_found(id)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_that_keeps_none_accepts_what_any_store_does() {
        let budget = Budget::alone(1 << 20);
        for (store, keeps) in [(ResponseStore::default(), true), (ResponseStore::KeepingNone, false)] {
            let insert = |id: &str, bytes: usize| {
                let parts = vec![(ResponsePart::Response.name(), Bytes::from(vec![b' '; bytes]))];
                store.insert(&budget, StoredResponse { id: id.to_owned(), parts })
            };
            assert!(insert("small", 1));
            assert!(!insert("large", budget.response_store_limit()));
            assert_eq!(store.read(budget.tenant(), "small", ResponsePart::Response).is_ok(), keeps);
        }
    }
}
