//! Serves a request that scores prompts.

use std::sync::Arc;
use std::time::Instant;

use actix_web::{HttpResponse, web};

use super::call::Call;
use super::reply::collect_whole;
use super::writing::respond;
use crate::api::judging::JudgingReader;
use crate::api::{ApiError, ErrorKind};

/// A request runs again if the weights change between its prompts, but at most this many times in all.
const MAX_RUNS: usize = 8;

pub async fn judge(call: Call, payload: web::Payload, read: JudgingReader) -> Result<HttpResponse, ApiError> {
    let arrived = Instant::now();
    let permit = Arc::clone(&call.caller.permit);
    let body = call.read_body(payload).await?;
    call.runtime.check_following()?;
    permit.enqueue()?;
    let (judging, charges) = call.parse(body, read).await?;
    for _ in 0..MAX_RUNS {
        let request = Arc::clone(&judging.request);
        let reply = call.runtime.engine.submit(request, Arc::clone(&permit), arrived, true)?;
        let (choices, held) = collect_whole(&call, reply, judging.request.choices()).await?;
        if let Some(scored) = judging.gather(&call.service, choices)? {
            return respond(call, charges, move |output| judging.write(&scored, output).map(|()| drop(held))).await;
        }
    }
    let message = format!(
        "The weights changed during each of {MAX_RUNS} runs of this request, and all its scores must come from the same \
         weights. Send it again, or in smaller parts."
    );
    Err(ApiError::new(ErrorKind::Conflict, message).with_code("weights_changed"))
}
