//! Writes a large reply on a thread of the blocking pool, no faster than the client reads it.
//!
//! A reply's JSON is many times larger than the data that it is serialized from, so it is not built in memory all at
//! once. serde can't suspend a serialization, so the thread blocks until the client has read the previous chunk.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use actix_web::HttpResponse;
use actix_web::body::SizedStream;
use actix_web::http::header::ContentType;
use actix_web::web::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::call::{Call, RequestCharges};
use crate::api::{ApiError, Output};
use crate::budget::Purpose;
use crate::server::tenant::{Job, Tenant};

const PIECE_BYTES: usize = 16 << 10;
/// A reply up to this size is buffered and sent with a `Content-Length`, if its tenant has the memory for that.
const SIZED_REPLY_BYTES: usize = 1 << 20;

pub enum Written<T> {
    Piece(Bytes),
    /// Everything is written, and this is what the work returned.
    Done(T),
}

struct PieceSender<'a, T>(&'a mpsc::Sender<Written<T>>);

impl<T> Write for PieceSender<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(Written::Piece(Bytes::copy_from_slice(chunk))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A reply that a blocking thread is writing. Dropping this ends the work and frees the thread.
pub struct Writing<T> {
    pieces: mpsc::Receiver<Written<T>>,
    tenant: Arc<Tenant>,
}

impl<T: Send + 'static> Writing<T> {
    pub fn start(call: &Call, work: impl FnOnce(&mut Output) -> io::Result<T> + Send + 'static) -> Self {
        let (sender, pieces) = mpsc::channel(1);
        let tenant = Arc::clone(&call.caller.permit.tenant);
        let writing = Self { pieces, tenant: Arc::clone(&tenant) };
        let write = move || {
            let mut pieces = PieceSender(&sender);
            let mut output: Output = BufWriter::with_capacity(PIECE_BYTES, &mut pieces);
            // Writing fails only when the client has left.
            let written = tenant.threads.run(|| work(&mut output).and_then(|result| output.flush().map(|()| result)));
            if let Ok(result) = written {
                sender.blocking_send(Written::Done(result)).ok();
            }
        };
        tokio::task::spawn_blocking(write);
        writing
    }

    pub async fn next(&mut self) -> Result<Written<T>, ApiError> {
        // The thread produces one chunk for each chunk that is received here. Holding a permit while receiving
        // therefore limits how many of the tenant's threads are busy.
        let _permit = self.tenant.threads.permit(Job::Reply).await;
        self.tenant.activity.note();
        self.pieces.recv().await.ok_or_else(|| ApiError::internal("writing the reply failed"))
    }
}

/// Responds with JSON that is already serialized. `charges` are held until the client has read it.
pub fn respond_with(call: &Call, json: Vec<u8>, charges: impl Sized + 'static) -> HttpResponse {
    let mut rest = Bytes::from(json);
    let length = rest.len() as u64;
    let activity = call.caller.permit.tenant.activity.clone();
    let pieces = std::iter::from_fn(move || {
        let _charges = &charges;
        activity.note();
        let piece = rest.split_to(rest.len().min(PIECE_BYTES));
        (!piece.is_empty()).then_some(Ok::<_, ApiError>(piece))
    });
    HttpResponse::Ok().content_type(ContentType::json()).body(SizedStream::new(length, stream::iter(pieces)))
}

/// Responds with the JSON that `work` writes.
pub async fn respond(
    call: Call,
    charges: RequestCharges,
    work: impl FnOnce(&mut Output) -> io::Result<()> + Send + 'static,
) -> Result<HttpResponse, ApiError> {
    let mut writing = Writing::start(&call, work);
    let mut response = HttpResponse::Ok();
    response.content_type(ContentType::json());
    let mut head = Vec::new();
    let mut length = 0;
    let mut charge = call.budget().empty_charge(Purpose::Work);
    let mut is_whole = false;
    while !is_whole && length <= SIZED_REPLY_BYTES && charge.try_grow(PIECE_BYTES).is_ok() {
        match writing.next().await? {
            Written::Piece(piece) => {
                length += piece.len();
                head.push(Ok::<_, ApiError>(piece));
            }
            Written::Done(()) => is_whole = true,
        }
    }
    let rest = stream::try_unfold((writing, call, (charges, charge)), move |(mut writing, call, charges)| async move {
        let next = if is_whole { Ok(Written::Done(())) } else { writing.next().await };
        Ok(match next.inspect_err(|error| call.caller.failed_midway(error))? {
            Written::Piece(piece) => Some((piece, (writing, call, charges))),
            Written::Done(()) => None,
        })
    });
    let body = stream::iter(head).chain(rest);
    Ok(if is_whole { response.body(SizedStream::new(length as u64, body)) } else { response.streaming(body) })
}
