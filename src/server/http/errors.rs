//! The errors that HTTP and the actors add to those of the wire formats, and how any error is sent.

use actix_web::error::BlockingError;
use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, HttpResponseBuilder, ResponseError};

use crate::api::{ApiError, ErrorKind, RouteError};
use crate::server::actors::RequestError;
use crate::server::tenant::Refusal;

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.kind as u16).expect("each kind's number is a status")
    }

    fn error_response(&self) -> HttpResponse {
        head_of(self).json(self.body())
    }
}

/// Returns the error response for a request to `path`, in the format that the route's clients expect.
pub fn response_for(path: &str, error: &ApiError) -> HttpResponse {
    let RouteError { status, body } = RouteError::new(path, error);
    let status = StatusCode::from_u16(status).expect("a route's error has a valid status");
    head_of(error).status(status).json(body)
}

fn head_of(error: &ApiError) -> HttpResponseBuilder {
    let mut response = HttpResponse::build(error.status_code());
    if let Some(seconds) = error.retry_seconds {
        response.insert_header((header::RETRY_AFTER, seconds));
    }
    match error.kind {
        ErrorKind::Unauthorized => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
        ErrorKind::UnsupportedEncoding => response.insert_header((header::ACCEPT_ENCODING, "zstd")),
        // The connection closes, because the rest of the body won't be read or a retry should reach another server.
        ErrorKind::Timeout | ErrorKind::Unavailable => response.force_close(),
        _ => &mut response,
    };
    response
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Failed(failure) => failure.into(),
            RequestError::Refused(refusal) => refusal.into(),
            RequestError::Shortage(shortage) => shortage.into(),
            RequestError::ShuttingDown => Self::new(ErrorKind::Unavailable, "The server is shutting down.")
                .with_code("shutting_down")
                .with_retry(1),
            // A router would take a 5xx for a fault, and shut this server out long after the pause.
            RequestError::Paused => Self::new(ErrorKind::RateLimited, "The server is paused for training.")
                .with_code("paused")
                .with_retry(1),
            RequestError::EngineStopped | RequestError::Unfinished => Self::internal(error),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self::at_limit(refusal, refusal.retry_seconds())
    }
}

impl From<BlockingError> for ApiError {
    fn from(_: BlockingError) -> Self {
        Self::new(ErrorKind::Internal, "The server failed while handling the request.")
    }
}
