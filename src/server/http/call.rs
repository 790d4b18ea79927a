//! An authenticated request as a handler sees it. Its body is parsed on the blocking pool, off the async threads.

use std::future::{Ready, ready};
use std::sync::Arc;

use crate::api::ErrorKind;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::{FromRequest, HttpMessage, HttpRequest, dev, web};
use futures_util::StreamExt;

use super::body::Body;
use super::exchange::Caller;
use super::runtime::Runtime;
use super::zstd;
use crate::api::{ApiError, Field, Service, parse_body, too_large};
use crate::budget::{Budget, Charge, Purpose};
use crate::server::tenant::Job;

/// A body larger than this is slow to parse, so it counts against a separate thread limit and can't delay small ones.
const LARGE_BODY_BYTES: usize = 64 << 10;
/// The memory charged for a request's connection, its actor, and the buffers through which its reply is written.
const EXCHANGE_BYTES: usize = 192 << 10;
/// The token ids, stop strings and names that a request keeps take at most this many times their size in the body.
const KEPT_PER_BODY_BYTE: usize = 4;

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
    is_compressed: bool,
}

impl FromRequest for Call {
    type Error = ApiError;
    type Future = Ready<Result<Self, ApiError>>;

    fn from_request(request: &HttpRequest, _: &mut dev::Payload) -> Self::Future {
        let extract = |is_compressed: bool| {
            Some(Self {
                service: request.app_data().cloned()?,
                runtime: request.app_data().cloned()?,
                caller: request.extensions().get().cloned()?,
                declared_bytes: request
                    .headers()
                    .get(CONTENT_LENGTH)
                    .and_then(|length| length.to_str().ok()?.parse().ok()),
                is_compressed,
            })
        };
        match zstd::is_declared(request.headers()) {
            Ok(is_compressed) => ready(extract(is_compressed).ok_or_else(|| ApiError::unauthorized(false))),
            Err(error) => ready(Err(error)),
        }
    }
}

impl Call {
    pub fn budget(&self) -> &Budget {
        &self.caller.permit.budget
    }

    /// Reads the whole body, whatever its content type says, and decompresses it.
    pub async fn read_body(&self, payload: web::Payload) -> Result<Body, ApiError> {
        let body = self.receive(payload).await?;
        if self.is_compressed { self.decompress(body).await } else { Ok(body) }
    }

    async fn decompress(&self, compressed: Body) -> Result<Body, ApiError> {
        let admission = Arc::clone(&self.caller.permit);
        let permit = admission.tenant.threads.permit(job_for(&compressed.bytes)).await;
        web::block(move || {
            let _permit = permit;
            let Body { bytes, charge: _charge, limit } = compressed;
            admission.tenant.threads.run(|| zstd::decompress(&bytes, &admission.budget, limit))
        })
        .await?
    }

    async fn receive(&self, mut payload: web::Payload) -> Result<Body, ApiError> {
        let limit = self.service.max_body_bytes();
        if self.declared_bytes.is_some_and(|bytes| bytes > limit) {
            return Err(too_large(limit));
        }
        let read = async {
            let mut body = Body::empty(self.budget(), limit);
            while let Some(chunk) = payload.next().await {
                let chunk = chunk.map_err(|error| {
                    ApiError::new(ErrorKind::InvalidRequest, format!("The body broke off: {error}."))
                })?;
                body.reserve(chunk.len(), self.declared_bytes)?;
                body.bytes.extend_from_slice(&chunk);
            }
            Ok::<_, ApiError>(body)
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
        Body { bytes, charge, .. }: Body,
        read: impl FnOnce(Field) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, RequestCharges), ApiError> {
        let admission = Arc::clone(&self.caller.permit);
        let service = self.service.clone();
        let permit = admission.tenant.threads.permit(job_for(&bytes)).await;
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

fn job_for(body: &[u8]) -> Job {
    if body.len() > LARGE_BODY_BYTES { Job::LargeBody } else { Job::SmallBody }
}
