//! A request of any route that runs the model, from its body to its reply.

use std::io;
use std::sync::Arc;

use crate::api::judging::{Judging, Scored, judging_route};
use crate::api::{
    Accepted, ApiError, ErrorKind, Field, GENERATING_ROUTES, Output, Service, model_paths, parse_body, shown, too_large,
};
use crate::budget::Budget;
use crate::engine::{Delta, ValidRequest};

pub enum ParsedRequest {
    Generating(Accepted),
    Judging(Judging),
}

impl ParsedRequest {
    /// Reads the body of a request to the route at `path`. The request may take up to `memory_bytes`.
    pub fn read(service: &Arc<Service>, path: &str, body: &[u8], memory_bytes: usize) -> Result<Self, ApiError> {
        if body.len() > service.max_body_bytes() {
            return Err(too_large(service.max_body_bytes()));
        }
        let budget = Budget::alone(memory_bytes);
        let parsed = parse_body(service, &budget, None, body, |body| Self::read_field(service, path, body))?;
        let request = parsed.request();
        budget.check_fits(request.queued_bytes() + request.prepared_bytes() + request.peak_bytes(true))?;
        Ok(parsed)
    }

    fn read_field(service: &Arc<Service>, path: &str, body: Field) -> Result<Self, ApiError> {
        if let Some(read) = judging_route(path) {
            return read(body).map(Self::Judging);
        }
        let Some((_, read)) = GENERATING_ROUTES.iter().find(|(known, _)| *known == path) else {
            let known = Vec::from_iter(model_paths()).join(", ");
            let message = format!("{} is no route that runs the model. Those are: {known}.", shown(&path.into()));
            return Err(ApiError::new(ErrorKind::NotFound, message));
        };
        let accepted = read(body, Arc::clone(service))?;
        if accepted.is_streamed {
            return Err(ApiError::invalid("stream", "must be false without a server"));
        }
        Ok(Self::Generating(accepted))
    }

    pub fn request(&self) -> &Arc<ValidRequest> {
        match self {
            Self::Generating(accepted) => &accepted.request,
            Self::Judging(judging) => &judging.request,
        }
    }

    /// Takes one joined delta for each choice. The weights must not have changed while a judging request ran.
    pub(super) fn finish(self, service: &Service, choices: Vec<Delta>) -> Result<Finished, ApiError> {
        match self {
            Self::Generating(accepted) => Ok(Finished::Generated { accepted, choices }),
            Self::Judging(judging) => match judging.gather(service, choices)? {
                Some(scored) => Ok(Finished::Scored { judging, scored }),
                None => Err(ApiError::internal("the weights changed while it ran")),
            },
        }
    }
}

/// A request whose results are complete. A caller reads them as they are, or writes the route's reply.
pub enum Finished {
    Generated { accepted: Accepted, choices: Vec<Delta> },
    Scored { judging: Judging, scored: Scored },
}

impl Finished {
    /// Writes the JSON that the server would send.
    pub fn write(self, output: &mut Output) -> io::Result<()> {
        match self {
            Self::Generated { mut accepted, choices } => accepted.writer.whole(choices, output),
            Self::Scored { judging, scored } => judging.write(&scored, output),
        }
    }
}
