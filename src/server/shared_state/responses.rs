//! Keeps each stored response in a hash of the store, with a field for each part.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use redis::{Connection, RedisResult, Script, ScriptInvocation};

use super::store::{Store, key};
use crate::api::{ApiError, ErrorKind, ResponsePart, SharedResponses, StoreCap, StoredResponse};
use crate::engine::TenantId;
use crate::server::tenant::Tenants;

const VERSION_FIELD: &str = "version";
const VERSION: &str = "1";
/// OpenAI keeps a response for as long.
const EXPIRY_SECONDS: u64 = 30 * 24 * 3600;
const RESPONSE_PREFIX: &str = "response:";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("responses.lua")));

pub struct Responses {
    pub store: Arc<Store>,
    pub tenants: Arc<Tenants>,
}

/// Prepares a call of `responses.lua`, which removes the response `id` unless parts are added to the call.
fn change(tenant: &str, id: &str, cap: StoreCap, bytes: usize) -> ScriptInvocation<'static> {
    let mut call = SCRIPT.prepare_invoke();
    call.key(key(tenant, "responses")).key(key(tenant, "response_sizes"));
    call.arg(key(tenant, RESPONSE_PREFIX)).arg(id).arg(EXPIRY_SECONDS).arg(cap.responses).arg(cap.bytes).arg(bytes);
    call
}

pub fn remove_all(connection: &mut Connection, tenant: &str) -> RedisResult<()> {
    change(tenant, "", StoreCap { responses: 0, bytes: 0 }, 0).invoke(connection)
}

fn unavailable(cause: &str) -> ApiError {
    let message = format!("Stored responses can't be reached now, because {cause}.");
    ApiError::new(ErrorKind::Unavailable, message).with_code("store_unavailable").with_retry(1)
}

impl Responses {
    /// `call` gets the tenant's name, which is what all replicas know it by.
    fn call<T>(
        &self,
        tenant: TenantId,
        call: impl FnOnce(&mut Connection, &str) -> RedisResult<T>,
    ) -> Result<T, ApiError> {
        let tenant = self.tenants.get(tenant).ok_or_else(|| unavailable("the tenant was removed"))?;
        if self.store.is_down() {
            return Err(unavailable("the shared store is down"));
        }
        self.store.call(|connection| call(connection, &tenant.name)).map_err(|error| {
            tracing::warn!("the shared store failed a request: {error}");
            unavailable("the shared store failed")
        })
    }
}

impl SharedResponses for Responses {
    fn insert(&self, tenant: TenantId, response: &StoredResponse, cap: StoreCap) -> Result<(), ApiError> {
        self.call(tenant, |connection, tenant| {
            let mut call = change(tenant, &response.id, cap, response.bytes());
            call.arg(VERSION_FIELD).arg(VERSION);
            for (name, json) in &response.parts {
                call.arg(name).arg(&json[..]);
            }
            call.invoke(connection)
        })
    }

    fn read(&self, tenant: TenantId, id: &str, part: ResponsePart) -> Result<Option<Bytes>, ApiError> {
        let (version, json): (Option<String>, Option<Vec<u8>>) = self.call(tenant, |connection, tenant| {
            redis::cmd("HMGET")
                .arg(key(tenant, RESPONSE_PREFIX) + id)
                .arg(VERSION_FIELD)
                .arg(part.name())
                .query(connection)
        })?;
        if version.is_some_and(|version| version != VERSION) {
            return Err(unavailable("a later version of the server has stored this one"));
        }
        Ok(json.map(Bytes::from))
    }

    fn remove(&self, tenant: TenantId, id: &str) -> Result<bool, ApiError> {
        let no_cap = StoreCap { responses: usize::MAX, bytes: usize::MAX };
        self.call(tenant, |connection, tenant| change(tenant, id, no_cap, 0).invoke(connection))
    }
}
