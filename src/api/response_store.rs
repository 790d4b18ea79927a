//! Each tenant's latest responses, for `previous_response_id` and `item_reference`.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::api::ErrorKind;
use bytes::Bytes;
use dashmap::DashMap;

use super::error::{ApiError, shown};
use crate::budget::{Budget, Charge, Purpose};
use crate::engine::TenantId;

const MAX_RESPONSES: usize = 4096;
const ENTRY_BYTES: usize = 512;
/// An item takes this much besides its JSON, with its id.
const ITEM_BYTES: usize = 192;

/// The conversation up to a response's end.
pub struct StoredConversation {
    /// The JSON of its [`Messages`](crate::chat::Messages).
    pub messages: Box<str>,
    /// The tools that its items loaded, as a JSON list.
    pub loaded_tools: Box<str>,
}

pub struct StoredItem {
    pub id: String,
    pub json: Bytes,
}

pub struct StoredResponse {
    id: String,
    pub conversation: StoredConversation,
    /// The output items are also kept one by one, so that a reference to one costs no more than that item's size.
    items: Vec<StoredItem>,
    pub json: Bytes,
    bytes: usize,
    _charge: Charge,
}

#[derive(Default)]
pub struct ResponseStore {
    /// Each tenant's stored responses, from oldest to newest.
    latest: DashMap<TenantId, VecDeque<Arc<StoredResponse>>>,
    keeps_none: bool,
}

fn not_found(id: &str) -> ApiError {
    let message = format!(
        "There is no stored response {}. Only a tenant's latest are kept, until the server stops.",
        shown(&id.into())
    );
    ApiError::new(ErrorKind::NotFound, message).with_code("previous_response_not_found")
}

impl ResponseStore {
    /// Returns a store for requests that can't know each other's ids. It drops each response at once, but accepts the
    /// same ones as any store, so that a reply's `store` is what the server would give.
    pub fn keeping_none() -> Self {
        Self { keeps_none: true, ..Self::default() }
    }

    /// Stores a response, evicting the tenant's oldest ones to make room. Returns false if the response is larger than
    /// the tenant's whole store.
    pub(super) fn insert(
        &self,
        budget: &Budget,
        id: String,
        conversation: StoredConversation,
        items: Vec<StoredItem>,
        json: Bytes,
    ) -> bool {
        let conversation_bytes = conversation.messages.len() + conversation.loaded_tools.len();
        let item_bytes: usize = items.iter().map(|item| ITEM_BYTES + item.json.len()).sum();
        let bytes = ENTRY_BYTES + conversation_bytes + item_bytes + json.len();
        let limit = budget.response_store_limit();
        if bytes > limit {
            return false;
        }
        if self.keeps_none {
            return true;
        }
        let mut latest = self.latest.entry(budget.tenant()).or_default();
        let mut total = bytes + latest.iter().map(|stored| stored.bytes).sum::<usize>();
        while total > limit || latest.len() >= MAX_RESPONSES {
            total -= latest.pop_front().map_or(0, |oldest| oldest.bytes);
        }
        let mut charge = budget.of_same_tenant().empty_charge(Purpose::Work);
        // The store has its own limit, so the charge is forced. A temporary shortage must not lose the response.
        charge.force_to(bytes);
        latest.push_back(Arc::new(StoredResponse { id, conversation, items, json, bytes, _charge: charge }));
        true
    }

    pub(super) fn forget_tenant(&self, tenant: TenantId) {
        self.latest.remove(&tenant);
    }

    pub fn get(&self, tenant: TenantId, id: &str) -> Result<Arc<StoredResponse>, ApiError> {
        self.latest
            .get(&tenant)
            .and_then(|latest| latest.iter().rfind(|stored| stored.id == id).cloned())
            .ok_or_else(|| not_found(id))
    }

    /// Returns the JSON of the output item `id`, which is looked for in the response `response_id`.
    pub(super) fn item(&self, tenant: TenantId, response_id: &str, id: &str) -> Result<Bytes, ApiError> {
        if let Ok(stored) = self.get(tenant, response_id)
            && let Some(item) = stored.items.iter().find(|item| item.id == id)
        {
            return Ok(item.json.clone());
        }
        let message = format!(
            "There is no stored item {}. Only the output items of a tenant's latest responses are kept, until the \
             server stops. Send the item itself.",
            shown(&id.into())
        );
        Err(ApiError::new(ErrorKind::NotFound, message).with_code("item_not_found"))
    }

    pub fn remove(&self, tenant: TenantId, id: &str) -> Result<(), ApiError> {
        self.get(tenant, id)?;
        self.latest.entry(tenant).and_modify(|latest| latest.retain(|stored| stored.id != id));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_that_keeps_none_accepts_what_any_store_does() {
        let budget = Budget::alone(1 << 20);
        for (store, keeps) in [(ResponseStore::default(), true), (ResponseStore::keeping_none(), false)] {
            let insert = |id: &str, bytes: usize| {
                let conversation = StoredConversation { messages: "[]".into(), loaded_tools: "[]".into() };
                store.insert(&budget, id.to_owned(), conversation, Vec::new(), Bytes::from(vec![b' '; bytes]))
            };
            assert!(insert("small", 1));
            assert!(!insert("large", budget.response_store_limit()));
            assert_eq!(store.get(budget.tenant(), "small").is_ok(), keeps);
        }
    }
}
