//! Errors in TypeSafe's format.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Deserializer, Value};

use crate::api::error::{ApiError, ErrorKind};

#[derive(Serialize, JsonSchema)]
pub struct SystemOneError<'a> {
    detail: SystemOneDetail<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum SystemOneDetail<'a> {
    /// Invalid input, which has the status 422.
    Invalid(Vec<InvalidField<'a>>),
    Other {
        error_type: &'static str,
        message: &'a str,
    },
}

#[derive(Serialize, JsonSchema)]
struct InvalidField<'a> {
    /// The keys and indices that lead to the field, beginning with `body`.
    loc: Vec<Value>,
    msg: &'a str,
    r#type: &'static str,
}

impl<'a> From<&'a ApiError> for SystemOneError<'a> {
    fn from(ApiError { kind, message, param, code, .. }: &'a ApiError) -> Self {
        let error_type = match *kind {
            ErrorKind::InvalidRequest => {
                let loc = location(param.as_deref());
                let field = InvalidField { loc, msg: message, r#type: code.unwrap_or("value_error") };
                return Self { detail: SystemOneDetail::Invalid(vec![field]) };
            }
            ErrorKind::Unauthorized => "authentication_error",
            ErrorKind::Forbidden => "permission_error",
            ErrorKind::NotFound => "not_found_error",
            ErrorKind::RateLimited => "rate_limit_error",
            kind if kind.is_server_fault() => "server_error",
            _ => "invalid_request_error",
        };
        Self { detail: SystemOneDetail::Other { error_type, message } }
    }
}

/// Splits a field's path, such as `questions["a.b"].criteria[1]`, into its steps.
fn location(path: Option<&str>) -> Vec<Value> {
    let mut steps = vec![Value::from("body")];
    let mut rest = path.filter(|path| *path != "body").unwrap_or_default();
    while !rest.is_empty() {
        // A step in brackets is also a JSON list of one item.
        let mut lists = Deserializer::from_str(rest).into_iter::<(Value,)>();
        let length = if let Some(Ok((step,))) = lists.next() {
            steps.push(step);
            lists.byte_offset()
        } else {
            let end = rest.find(['.', '[']).filter(|&end| end > 0).unwrap_or(rest.len());
            steps.push(Value::from(&rest[..end]));
            end
        };
        rest = rest[length..].trim_start_matches('.');
    }
    steps
}
