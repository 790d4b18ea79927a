//! A request that has been admitted, and its work off the async threads.

use std::convert::Infallible;
use std::future::{Ready, ready};

use actix_web::body::SizedStream;
use actix_web::http::StatusCode;
use actix_web::http::header::{CONTENT_LENGTH, ContentType};
use actix_web::{FromRequest, HttpMessage, HttpRequest, HttpResponse, dev, web};
use futures_util::StreamExt;

use super::exchange::Caller;
use super::runtime::Runtime;
use crate::server::wire::{ApiError, MAX_BODY_BYTES, Service, too_large};

/// A reply goes to the connection in pieces, so that it counts against its tenant until it has been read.
const PIECE_BYTES: usize = 64 << 10;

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
    /// Reads the whole body, whatever its content type says. Its size stays charged to the tenant, to stand for what is
    /// parsed out of it.
    pub async fn read_body(&self, mut payload: web::Payload) -> Result<Vec<u8>, ApiError> {
        if self.declared_bytes.is_some_and(|bytes| bytes > MAX_BODY_BYTES) {
            return Err(too_large());
        }
        let read = async {
            let mut body = Vec::new();
            while let Some(piece) = payload.next().await {
                let piece = piece
                    .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("The body broke off: {error}.")))?;
                if body.len() + piece.len() > MAX_BODY_BYTES {
                    return Err(too_large());
                }
                self.caller.ticket.hold(piece.len())?;
                body.extend_from_slice(&piece);
            }
            Ok(body)
        };
        let timeout = self.runtime.client_timeout;
        tokio::time::timeout(timeout, read).await.unwrap_or_else(|_| {
            self.runtime.metrics.server.client_timeouts.increment(1);
            let message =
                format!("The body took more than {} s to arrive (the server's --client-timeout).", timeout.as_secs());
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
        })
    }

    /// Runs `work` on the blocking pool, since parsing, tokenizing and writing JSON can take long. `bytes` is about how
    /// much there is to do.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Service) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (permits, service) = (self.caller.ticket.tenant.thread_for(bytes).await, self.service.clone());
        web::block(move || {
            let _permits = permits;
            work(&service)
        })
        .await?
    }

    pub fn respond(&self, json: String) -> Result<HttpResponse, ApiError> {
        self.caller.ticket.hold(json.len())?;
        let (length, json) = (json.len(), web::Bytes::from(json));
        let piece = move |start: usize| Ok::<_, Infallible>(json.slice(start..length.min(start + PIECE_BYTES)));
        let pieces = futures_util::stream::iter((0..length).step_by(PIECE_BYTES).map(piece));
        Ok(HttpResponse::Ok().content_type(ContentType::json()).body(SizedStream::new(length as u64, pieces)))
    }
}
