//! Reads the request in an input line. Its body stays as text, for the route's own reader.

use crate::api::{model_paths, shown};
use crate::batch_lines::{LineProblem, Members};

/// `metadata` is the user's own, and is never read. Any other member could be a field that belongs in the body.
const MEMBERS: [&str; 5] = ["custom_id", "method", "url", "body", "metadata"];

/// What a client would send to the server.
pub struct Post<'a> {
    pub path: &'static str,
    pub body: &'a str,
}

impl<'a> Post<'a> {
    pub fn of(members: &Members<'a>) -> Result<Self, LineProblem> {
        members.check_none_is_repeated()?;
        if let Some(name) = members.names().find(|name| !MEMBERS.contains(name)) {
            let name = shown(&name.into());
            let problem = format!(
                "has the unknown member {name}; put a request's fields in `body`, and data of your own in `metadata`"
            );
            return Err(LineProblem::new("unknown_parameter", problem));
        }
        let method = members.string("method")?;
        if method != "POST" {
            let problem = format!("has the `method` {}, which must be \"POST\"", shown(&method.into()));
            return Err(LineProblem::new("invalid_method", problem));
        }
        let url = members.string("url")?;
        let Some(path) = model_paths().find(|path| *path == url) else {
            let known = Vec::from_iter(model_paths()).join(", ");
            let problem = format!("has the `url` {}, which must be one of {known}", shown(&url.into()));
            return Err(LineProblem::new("invalid_url", problem));
        };
        Ok(Self { path, body: members.value("body")?.get() })
    }
}
