//! An authenticated request as a handler sees it. Its body is parsed on the blocking pool, off the async threads.

use std::future::{Ready, ready};
use std::sync::Arc;

use crate::api::ErrorKind;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::{FromRequest, HttpMessage, HttpRequest, dev, web};
use futures_util::StreamExt;

use super::exchange::Caller;
use super::runtime::Runtime;
use crate::api::{ApiError, Field, MAX_BODY_BYTES, Service, parse_body, too_large};
use crate::budget::{Budget, Charge, Purpose};
use crate::server::tenant::Job;

/// A body larger than this is slow to parse, so it counts against a separate thread limit and can't delay small ones.
const LARGE_BODY_BYTES: usize = 64 << 10;
/// The memory charged for a request's connection, its actor, and the buffers through which its reply is written.
const EXCHANGE_BYTES: usize = 192 << 10;
/// The token ids, stop strings and names that a request keeps take at most this many times their size in the body.
const KEPT_PER_BODY_BYTE: usize = 4;

pub struct Body {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Body {
    /// Reads an empty body as an object without fields.
    pub fn or_empty_object(self) -> Self {
        if self.bytes.is_empty() { Self { bytes: b"{}".into(), ..self } } else { self }
    }
}

/// The memory charges that a request holds until its reply has been read.
pub struct RequestCharges {
    _body: Charge,
    _exchange: Charge,
}

#[derive(Clone)]
pub struct Call {
    pub service: web::Data<Service>,
    pub runtime: web::Data<Runtime>,
    pub caller: Caller,
    declared_bytes: Option<usize>,
}

impl FromRequest for Call {
    type Error = ApiError;
    type Future = Ready<Result<Self, ApiError>>;

    fn from_request(request: &HttpRequest, _: &mut dev::Payload) -> Self::Future {
        let extract = || {
            Some(Self {
                service: request.app_data().cloned()?,
                runtime: request.app_data().cloned()?,
                caller: request.extensions().get().cloned()?,
                declared_bytes: request
                    .headers()
                    .get(CONTENT_LENGTH)
                    .and_then(|length| length.to_str().ok()?.parse().ok()),
            })
        };
        ready(extract().ok_or_else(|| ApiError::unauthorized(false)))
    }
}

impl Call {
    pub fn budget(&self) -> &Budget {
        &self.caller.permit.budget
    }

    /// Reads the whole body, whatever its content type says.
    pub async fn read_body(&self, mut payload: web::Payload) -> Result<Body, ApiError> {
        if self.declared_bytes.is_some_and(|bytes| bytes > MAX_BODY_BYTES) {
            return Err(too_large());
        }
        let read = async {
            let mut body = Vec::new();
            let mut charge = self.budget().empty_charge(Purpose::Queue);
            while let Some(chunk) = payload.next().await {
                let chunk = chunk.map_err(|error| {
                    ApiError::new(ErrorKind::InvalidRequest, format!("The body broke off: {error}."))
                })?;
                let length = body.len() + chunk.len();
                if length > MAX_BODY_BYTES {
                    return Err(too_large());
                }
                if length > body.capacity() {
                    // `Content-Length` only caps the buffer's growth, since a client can declare more than it sends.
                    let doubled = (2 * body.capacity()).min(self.declared_bytes.unwrap_or(MAX_BODY_BYTES));
                    let capacity = doubled.max(length);
                    // Both buffers exist during the copy.
                    charge.grow(capacity)?;
                    let freed = body.capacity();
                    body.reserve_exact(capacity - body.len());
                    charge.shrink(freed);
                }
                body.extend_from_slice(&chunk);
            }
            Ok(Body { bytes: body, charge })
        };
        let timeout = self.runtime.client_timeout;
        tokio::time::timeout(timeout, read).await.unwrap_or_else(|_| {
            self.runtime.metrics.server.client_timeouts.increment(1);
            let message =
                format!("The body took more than {} s to arrive (the server's --client-timeout).", timeout.as_secs());
            Err(ApiError::new(ErrorKind::Timeout, message))
        })
    }

    /// Parses a body as JSON and passes it to `read`. This runs on the blocking pool, because tokenizing and compiling
    /// a grammar can be slow.
    pub async fn parse<T: Send + 'static>(
        &self,
        Body { bytes, charge }: Body,
        read: impl FnOnce(Field) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, RequestCharges), ApiError> {
        let admission = Arc::clone(&self.caller.permit);
        let service = self.service.clone();
        let job = if bytes.len() > LARGE_BODY_BYTES { Job::LargeBody } else { Job::SmallBody };
        let permit = admission.tenant.threads.permit(job).await;
        web::block(move || {
            let _permit = permit;
            let exchange =
                admission.budget.charge(Purpose::Work, EXCHANGE_BYTES + (KEPT_PER_BODY_BYTE - 1) * bytes.len())?;
            let read = admission
                .tenant
                .threads
                .run(|| parse_body(&service, &admission.budget, Some(&admission.request_id), &bytes, read))?;
            Ok((read, RequestCharges { _body: charge, _exchange: exchange }))
        })
        .await?
    }
}
