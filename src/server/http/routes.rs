//! The route table, which maps each path to its handler. The routes that run the model come from
//! [`GENERATING_ROUTES`] and [`JUDGING_ROUTES`], so a new wire format needs no entry here.

use actix_web::http::{Method, header};
use actix_web::{HttpRequest, HttpResponse, ResponseError, Route, web};

use super::call::Call;
use super::{judging, openapi, reply, status, stored_responses, training, writing};
use crate::api::judging::JUDGING_ROUTES;
use crate::api::{ApiError, ErrorKind, Field, GENERATING_ROUTES, messages, responses, tokenize};
use crate::budget::Purpose;
use crate::server::page;

/// The routes that a listener serves in addition to `/health`.
#[derive(Clone, Copy)]
pub struct RouteSet {
    pub api: bool,
    pub metrics: bool,
}

impl RouteSet {
    fn routes(self) -> Vec<(Method, &'static str, Route)> {
        let converting = |conversion| web::to(move |call, payload| convert(call, payload, conversion));
        let api = [
            (Method::POST, "/v1/responses/input_tokens", converting(responses::count_tokens)),
            (Method::GET, stored_responses::PATH, web::to(stored_responses::get)),
            (Method::DELETE, stored_responses::PATH, web::to(stored_responses::delete)),
            (Method::POST, "/v1/messages/count_tokens", converting(messages::count_tokens)),
            (Method::POST, "/tokenize", converting(tokenize::tokenize)),
            (Method::POST, "/detokenize", converting(tokenize::detokenize)),
            (Method::GET, "/tokenizer_info", web::to(status::tokenizer_info)),
            (Method::GET, "/v1/models", web::to(status::models)),
            (Method::GET, "/v1/models/{name:.+}", web::to(status::model)),
            (Method::GET, "/server_info", web::to(status::server_info)),
            (Method::GET, "/get_server_info", web::to(status::cache_info)),
            (Method::GET, "/kv_event_sources", web::to(status::event_sources)),
            (Method::GET, "/version", web::to(status::version)),
            (Method::GET, "/openapi.json", web::to(openapi::serve)),
            (Method::GET, "/", web::to(page::index)),
            (Method::GET, "/page/{file}", web::to(page::file)),
        ];
        let generating = GENERATING_ROUTES.map(|(path, read)| {
            (Method::POST, path, web::to(move |call, payload| reply::generate(call, payload, read)))
        });
        let judging = JUDGING_ROUTES.iter().map(|&(path, read)| {
            (Method::POST, path, web::to(move |call, payload| judging::judge(call, payload, read)))
        });
        let mut routes = Vec::new();
        if self.api {
            routes.extend(generating);
            routes.extend(judging);
            routes.extend(api);
        }
        routes.push((Method::GET, "/health", web::to(status::health)));
        if self.metrics {
            let handler = if self.api { web::to(status::metrics) } else { web::to(status::metrics_of_each_tenant) };
            routes.push((Method::GET, "/metrics", handler));
        }
        routes
    }

    pub fn configure(self, app: &mut web::ServiceConfig) {
        let mut routes = self.routes();
        if self.api {
            routes.extend(training::routes().into_iter().map(|route| (route.method, route.path, route.handler)));
        }
        // Consecutive routes with the same path become one resource, which answers other methods with a 405.
        let mut routes = routes.into_iter().peekable();
        while let Some((method, path, route)) = routes.next() {
            let mut allowed = method.to_string();
            let mut resource = web::resource(path).route(route.method(method));
            while let Some((method, _, route)) = routes.next_if(|next| next.1 == path) {
                allowed = format!("{allowed}, {method}");
                resource = resource.route(route.method(method));
            }
            app.service(resource.default_service(web::to(move |request| wrong_method(request, allowed.clone()))));
        }
        app.default_service(web::to(move |request| self.no_such_route(request)));
    }

    async fn no_such_route(self, request: HttpRequest) -> HttpResponse {
        let known: Vec<_> =
            self.routes().iter().map(|(method, path, _)| format!("{method} {}", path.replace(":.+", ""))).collect();
        let message = format!("There is no route {}. The routes are: {}.", request.path(), known.join(", "));
        ApiError::new(ErrorKind::NotFound, message).error_response()
    }
}

async fn convert(
    call: Call,
    payload: web::Payload,
    conversion: tokenize::Conversion,
) -> Result<HttpResponse, ApiError> {
    let convert = move |body: Field| {
        let budget = body.parsing.budget;
        let json = conversion(body)?;
        Ok((budget.charge(Purpose::Queue, json.capacity())?, json))
    };
    let body = call.read_body(payload).await?;
    let ((charge, json), charges) = call.parse(body, convert).await?;
    Ok(writing::respond_with(&call, json.into_bytes(), (charges, charge)))
}

async fn wrong_method(request: HttpRequest, allowed: String) -> HttpResponse {
    let message = format!("{} takes {allowed}, not {}.", request.path(), request.method());
    let mut response = ApiError::new(ErrorKind::MethodNotAllowed, message).error_response();
    let allowed = header::HeaderValue::from_str(&allowed).expect("methods' names are a header value");
    response.headers_mut().insert(header::ALLOW, allowed);
    response
}
