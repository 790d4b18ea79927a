//! The HTTP routes. Wire formats are translated here into the engine's one request type and from its one event type.

mod body;
mod chat;
mod completions;
mod error;
mod fields;
mod generate;
mod logprob_options;
mod messages;
mod options;
mod reply;
mod service;
mod status;
mod token_view;
mod tokenize;
mod usage;

use std::net::TcpListener;
use std::sync::Arc;

use actix_web::dev::Server;
use actix_web::http::{Method, StatusCode, header};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, ResponseError, Route, web};
use error::ApiError;
pub use service::{Limits, Service};

/// Handlers only move bytes; tokenizing and large replies go to the blocking pool.
const HTTP_WORKERS: usize = 2;
/// Longer than clients keep an idle connection, so that they never send on one that is being closed.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(120);

fn routes() -> Vec<(Method, &'static str, Route)> {
    vec![
        (Method::POST, "/v1/chat/completions", web::to(reply::generate::<chat::ChatFormat>)),
        (Method::POST, "/v1/completions", web::to(reply::generate::<completions::CompletionFormat>)),
        (Method::POST, "/inference/v1/generate", web::to(reply::generate::<generate::GenerateFormat>)),
        (Method::POST, "/tokenize", web::to(tokenize::tokenize)),
        (Method::POST, "/detokenize", web::to(tokenize::detokenize)),
        (Method::GET, "/tokenizer_info", web::to(tokenize::info)),
        (Method::GET, "/v1/models", web::to(status::models)),
        (Method::GET, "/v1/models/{name:.+}", web::to(status::model)),
        (Method::GET, "/health", web::to(status::health)),
        (Method::GET, "/metrics", web::to(status::metrics)),
    ]
}

pub fn serve(listener: TcpListener, service: Service) -> std::io::Result<Server> {
    let service = web::Data::from(Arc::new(service));
    let app = move || {
        let app = App::new().app_data(service.clone()).default_service(web::to(no_such_route));
        routes().into_iter().fold(app, |app, (method, path, route)| {
            let resource = web::resource(path).route(route.method(method.clone()));
            app.service(resource.default_service(web::to(move |request| wrong_method(request, method.clone()))))
        })
    };
    // With half-closed connections allowed, a handler that isn't streaming would outlive its client.
    let server = HttpServer::new(app).workers(HTTP_WORKERS).h1_allow_half_closed(false).keep_alive(KEEP_ALIVE);
    Ok(server.tcp_nodelay(true).listen(listener)?.run())
}

async fn no_such_route(request: HttpRequest) -> HttpResponse {
    let known: Vec<_> =
        routes().iter().map(|(method, path, _)| format!("{method} {}", path.replace(":.+", ""))).collect();
    let message = format!("There is no route {}. The routes are: {}.", request.path(), known.join(", "));
    ApiError::new(StatusCode::NOT_FOUND, message).error_response()
}

async fn wrong_method(request: HttpRequest, allowed: Method) -> HttpResponse {
    let message = format!("{} takes {allowed}, not {}.", request.path(), request.method());
    let mut response = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message).error_response();
    let allowed = header::HeaderValue::from_str(allowed.as_str()).expect("a method's name is a header value");
    response.headers_mut().insert(header::ALLOW, allowed);
    response
}
