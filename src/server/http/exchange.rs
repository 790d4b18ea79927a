//! The middleware around every request. It assigns a request id, checks the API key, and logs one line when the request
//! ends.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::http::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use actix_web::middleware::Next;
use actix_web::{HttpMessage, ResponseError, web};
use parking_lot::Mutex;

use super::connection::ConnectionState;
use super::errors;
use super::runtime::Runtime;
use super::traffic::InFlight;
use crate::api::{ApiError, messages};
use crate::server::actors::RequestError;
use crate::server::telemetry::Outcome;
use crate::server::tenant::{Access, AdmissionPermit};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Anthropic's clients use this header and the next.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const PLAIN_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const MAX_ID_BYTES: usize = 200;
/// These routes need no key. Any other path needs one, whether or not a route seems to match it.
const OPEN_ROUTES: [&str; 5] = ["/health", "/metrics", "/openapi.json", "/", "/page/{file}"];

fn runtime(request: &ServiceRequest) -> &web::Data<Runtime> {
    request.app_data::<web::Data<Runtime>>().expect("every app has the runtime")
}

fn keys(headers: &HeaderMap) -> [Option<&[u8]>; 2] {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    [bearer.map(str::as_bytes), headers.get(API_KEY).map(HeaderValue::as_bytes)]
}

/// Returns what the key in a request's headers allows.
pub fn access(runtime: &Runtime, headers: &HeaderMap) -> Option<Access> {
    keys(headers).into_iter().find_map(|key| runtime.tenants.authenticate(key))
}

/// What the middleware tells a handler about the caller.
#[derive(Clone)]
pub struct Caller {
    pub permit: Arc<AdmissionPermit>,
    pub may_train: bool,
    /// The status of a failure that happened after the response's headers were sent.
    late_status: Arc<Mutex<Option<StatusCode>>>,
}

impl Caller {
    pub fn failed_midway(&self, error: &ApiError) {
        *self.late_status.lock() = Some(error.status_code());
    }
}

/// The record of one request and its response. It lives until the reply is written or the client has left.
struct Exchange {
    id: String,
    /// The matched route's pattern, or `None` if no route matches. The log shows the pattern, because the path itself
    /// is text that the client controls.
    route: Option<String>,
    began: Instant,
    connection: ConnectionState,
    caller: Option<(Caller, InFlight)>,
    status: Option<StatusCode>,
    is_whole: bool,
}

impl Exchange {
    fn begin(request: &ServiceRequest) -> Self {
        let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
        let given = given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
        let connection = request.conn_data::<ConnectionState>().cloned().unwrap_or_default();
        connection.set_answering(true);
        Self {
            id: given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), str::to_owned),
            // The path is matched as the router sees it, percent-decoded.
            route: request.resource_map().match_pattern(request.match_info().as_str()),
            began: Instant::now(),
            connection,
            caller: None,
            status: None,
            is_whole: false,
        }
    }

    fn needs_key(&self) -> bool {
        self.route.as_deref().is_none_or(|route| !OPEN_ROUTES.contains(&route))
    }

    fn admit(&mut self, request: &ServiceRequest) -> Result<(), ApiError> {
        let runtime = runtime(request);
        if let Some(guard) = &runtime.browser_guard {
            guard.check(request.headers(), self.needs_key())?;
        }
        if !self.needs_key() {
            return Ok(());
        }
        let Some(Access { tenant, may_train }) = access(runtime, request.headers()) else {
            runtime.metrics.server.unauthorized.increment(1);
            return Err(ApiError::unauthorized(keys(request.headers()) != [None; 2]));
        };
        let in_flight = runtime.traffic.enter().ok_or(RequestError::ShuttingDown)?;
        self.connection.set_tenant(tenant.activity.clone());
        let caller = Caller {
            permit: Arc::new(AdmissionPermit::new(tenant, self.id.clone())),
            may_train,
            late_status: Arc::default(),
        };
        request.extensions_mut().insert(caller.clone());
        self.caller = Some((caller, in_flight));
        Ok(())
    }

    fn outcome(&self) -> Outcome {
        let late_status = self.caller.as_ref().and_then(|(caller, _)| *caller.late_status.lock());
        match late_status.or(self.status) {
            Some(StatusCode::TOO_MANY_REQUESTS) => Outcome::Refused,
            Some(status) if status.is_server_error() => Outcome::Error,
            Some(status) if status.is_client_error() => Outcome::Invalid,
            _ if self.is_whole => Outcome::Ok,
            _ => Outcome::Abandoned,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.connection.set_answering(false);
        if !self.needs_key() {
            return;
        }
        let permit = self.caller.as_ref().map(|(caller, _)| &caller.permit);
        let outcome = self.outcome();
        if let Some(permit) = permit {
            permit.tenant.metrics.ended(outcome);
            permit.budget.abandon();
        }
        let (prompt_tokens, generated_tokens) = permit.map(|permit| permit.tokens()).unwrap_or_default();
        tracing::info!(
            request_id = self.id,
            tenant = permit.map(|permit| permit.tenant.name.as_str()),
            route = self.route,
            status = self.status.map(|status| status.as_u16()),
            outcome = outcome.name(),
            prompt_tokens,
            generated_tokens,
            milliseconds = self.began.elapsed().as_millis() as u64,
            "request"
        );
    }
}

pub struct ExchangeBody(BoxBody, Exchange);

impl MessageBody for ExchangeBody {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.0.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<web::Bytes, Self::Error>>> {
        let next = Pin::new(&mut self.0).poll_next(context);
        self.1.is_whole |= matches!(next, Poll::Ready(None));
        next
    }
}

/// Gives every response a request id, and logs each request to a route that needs a key. This is the outermost
/// middleware, so it sees every request.
pub async fn record(
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> actix_web::Result<ServiceResponse<ExchangeBody>> {
    let exchange = Rc::new(RefCell::new(Exchange::begin(&request)));
    request.extensions_mut().insert(Rc::downgrade(&exchange));
    let mut response = next.call(request).await?;
    let mut exchange = Rc::into_inner(exchange).expect("others hold it only weakly").into_inner();
    exchange.status = Some(response.status());
    let id = HeaderValue::from_str(&exchange.id)?;
    response.headers_mut().insert(REQUEST_ID, id.clone());
    if exchange.route.as_ref().is_some_and(|route| route.starts_with(messages::PATH)) {
        response.headers_mut().insert(PLAIN_REQUEST_ID, id);
    }
    Ok(response.map_body(|_, body| ExchangeBody(body.boxed(), exchange)))
}

/// Checks the request's API key. This is the innermost middleware, because a CORS preflight request has no key and must
/// be answered before the check.
pub async fn authenticate(request: ServiceRequest, next: Next<BoxBody>) -> actix_web::Result<ServiceResponse> {
    let exchange = request.extensions().get::<Weak<RefCell<Exchange>>>().and_then(Weak::upgrade);
    let admitted = exchange.expect("every request is recorded").borrow_mut().admit(&request);
    let response = match admitted {
        Ok(()) => next.call(request).await?,
        Err(error) => request.error_response(error),
    };
    let error = response.response().error().and_then(|error| error.as_error());
    Ok(match error.map(|error| errors::response_for(response.request().path(), error)) {
        Some(reshaped) => response.into_response(reshaped),
        None => response,
    })
}
