//! Which handler has which path.

use actix_web::http::{Method, StatusCode, header};
use actix_web::{HttpRequest, HttpResponse, ResponseError, Route, web};

use super::error::ApiError;
use super::{chat, completions, generate, openapi, page, reply, status, tokenize};

/// What a listener serves, beside `/health`.
#[derive(Clone, Copy)]
pub struct Door {
    pub model: bool,
    pub metrics: bool,
}

impl Door {
    fn routes(self) -> Vec<(Method, &'static str, Route)> {
        let converting = |conversion| web::to(move |call, payload| tokenize::convert(call, payload, conversion));
        let model = [
            (Method::POST, "/v1/chat/completions", web::to(reply::generate::<chat::ChatFormat>)),
            (Method::POST, "/v1/completions", web::to(reply::generate::<completions::CompletionFormat>)),
            (Method::POST, "/inference/v1/generate", web::to(reply::generate::<generate::GenerateFormat>)),
            (Method::POST, "/tokenize", converting(tokenize::tokenize)),
            (Method::POST, "/detokenize", converting(tokenize::detokenize)),
            (Method::GET, "/tokenizer_info", web::to(tokenize::info)),
            (Method::GET, "/v1/models", web::to(status::models)),
            (Method::GET, "/v1/models/{name:.+}", web::to(status::model)),
            (Method::GET, "/openapi.json", web::to(openapi::serve)),
            (Method::GET, "/", web::to(page::index)),
            (Method::GET, "/page/{file}", web::to(page::file)),
        ];
        let mut routes = if self.model { Vec::from(model) } else { Vec::new() };
        routes.push((Method::GET, "/health", web::to(status::health)));
        routes.extend(self.metrics.then(|| (Method::GET, "/metrics", web::to(status::metrics))));
        routes
    }

    pub fn configure(self, app: &mut web::ServiceConfig) {
        for (method, path, route) in self.routes() {
            let resource = web::resource(path).route(route.method(method.clone()));
            app.service(resource.default_service(web::to(move |request| wrong_method(request, method.clone()))));
        }
        app.default_service(web::to(move |request| self.no_such_route(request)));
    }

    async fn no_such_route(self, request: HttpRequest) -> HttpResponse {
        let known: Vec<_> =
            self.routes().iter().map(|(method, path, _)| format!("{method} {}", path.replace(":.+", ""))).collect();
        let message = format!("There is no route {}. The routes are: {}.", request.path(), known.join(", "));
        ApiError::new(StatusCode::NOT_FOUND, message).error_response()
    }
}

async fn wrong_method(request: HttpRequest, allowed: Method) -> HttpResponse {
    let message = format!("{} takes {allowed}, not {}.", request.path(), request.method());
    let mut response = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message).error_response();
    let allowed = header::HeaderValue::from_str(allowed.as_str()).expect("a method's name is a header value");
    response.headers_mut().insert(header::ALLOW, allowed);
    response
}
