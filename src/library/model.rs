//! A loaded model. One caller at a time submits requests, and advances until they have ended.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::data::Data;
use super::engine_thread::EngineThread;
use super::error::{Error, guarded};
use super::results::{ResultForm, cache_event, result_of, take_chunk};
use super::tokenizer::Tokenizer;
use super::warnings;
use crate::checkpoint::{Checkpoint, MemoryTensor, UpdateRoot};
use crate::engine::{Command, EngineDead, UpdateError};
use crate::host;
use crate::offline::{Outcome, ParsedRequest, Runner};
use crate::tensor::PAGE_TOKENS;

/// Steps go on for this long before the caller gets control. Getting the GIL back can take 5 ms, which is too much for
/// every step, and an interrupt should still feel immediate.
const SLICE: Duration = Duration::from_millis(50);
/// A waiting request counts as one sequence for each this many bytes that it takes, if that is more than it has.
const BYTES_PER_SLOT: usize = 128 << 10;

struct Ticket {
    index: usize,
    form: ResultForm,
}

/// A request that has ended, or a stream's new tokens, with the index that it was submitted with.
pub struct Ended {
    pub index: usize,
    pub result: Result<Data, Error>,
}

pub struct Model {
    engine: EngineThread<Ticket>,
    /// The most memory that one request may take.
    request_bytes: usize,
}

impl Model {
    /// Loads the model that the command line's `flags` describe. It calls `poll` several times a second, and gives up
    /// with its error.
    pub fn load<E: From<Error>>(flags: Vec<String>, poll: impl FnMut() -> Result<(), E>) -> Result<Self, E> {
        warnings::keep();
        let engine = EngineThread::<Ticket>::start(flags, poll)?;
        Ok(Self { engine, request_bytes: host::memory_limit() })
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::new(Arc::clone(&self.engine.service), self.request_bytes)
    }

    pub fn max_model_len(&self) -> usize {
        self.engine.service.info.capacity.max_model_len
    }

    /// Returns the type that the checkpoint's config states for its weights.
    pub fn stated_dtype(&self) -> Option<String> {
        self.engine.service.info.stated_dtype.clone()
    }

    /// Returns the checkpoint's own sampling parameters, under the names that requests give them.
    pub fn sampling_defaults(&self) -> Data {
        let sampling = &self.engine.service.info.defaults.sampling;
        Data::Record(vec![
            ("temperature", Data::Float(f64::from(sampling.temperature))),
            ("top_p", Data::Float(sampling.top_p)),
            ("top_k", Data::Integer(sampling.top_k.unwrap_or(0) as u64)),
            ("min_p", Data::Float(f64::from(sampling.min_p))),
            ("repetition_penalty", Data::Float(f64::from(sampling.repetition_penalty))),
        ])
    }

    pub fn fingerprint(&self) -> Result<String, Error> {
        self.engine
            .call(|runner| Ok(runner.engine.version().fingerprint_with(runner.service.info.own_adapter.as_ref())))
    }

    /// Fails if [`Self::submit`] would refuse the request.
    pub fn check(&self, path: &str, body: &[u8]) -> Result<(), Error> {
        self.parse(path, body).map(drop)
    }

    /// Queues a request. Returns its size in sequences, by which a caller can bound what it has queued.
    pub fn submit(&self, index: usize, path: &str, body: &[u8], form: ResultForm) -> Result<usize, Error> {
        let parsed = self.parse(path, body)?;
        let request = parsed.request();
        let slots = request.choices().max(request.queued_bytes() / BYTES_PER_SLOT);
        self.engine.call(move |runner| {
            runner.submit(Ticket { index, form }, parsed);
            Ok(slots)
        })
    }

    /// Runs at least one step, and returns the requests that have ended.
    pub fn advance(&self) -> Result<Vec<Ended>, Error> {
        self.engine.call(run_slice)
    }

    /// Drops every request that hasn't ended.
    pub fn cancel_all(&self) {
        let cancel = |runner: &mut Runner<Ticket>| -> Result<(), Error> {
            runner.cancel_all();
            Ok(())
        };
        // An engine that has stopped has no requests.
        self.engine.call(cancel).ok();
    }

    /// Drops the request that was submitted with `index`, unless it has ended.
    pub fn cancel(&self, index: usize) -> Result<(), Error> {
        self.engine.call(move |runner| {
            runner.cancel(|ticket| ticket.index == index);
            Ok(())
        })
    }

    /// Starts to log the changes of the prefix cache, and returns the number of tokens in a page.
    pub fn start_cache_events(&self) -> Result<usize, Error> {
        self.engine.call(|runner| {
            runner.engine.start_cache_events();
            Ok(PAGE_TOKENS)
        })
    }

    /// Returns the changes of the prefix cache since the last call.
    pub fn take_cache_events(&self) -> Result<Data, Error> {
        self.engine
            .call(|runner| Ok(Data::List(runner.engine.take_cache_events().into_iter().map(cache_event).collect())))
    }

    pub fn reset_prefix_cache(&self) -> Result<(), Error> {
        self.engine.call(|runner| {
            let outcome = runner.engine.run_command(Command::ResetCache { restarts: false });
            outcome.map(drop).map_err(engine_error)
        })
    }

    pub fn update_from_folder(&self, folder: String, label: Option<String>) -> Result<(), Error> {
        self.engine.call(move |runner| {
            // The caller may read any folder. Opening it as an update brings the checks for half-written files.
            let anywhere = UpdateRoot::new(Path::new("/")).map_err(Error::fault)?;
            let opened = Checkpoint::open_within(&anywhere, &folder);
            let checkpoint = opened.map_err(|cause| Error::refusal(Some("weights"), format!("{folder}: {cause}")))?;
            runner.engine.update_weights(&checkpoint, label).map_err(|error| update_error("weights", error))
        })
    }

    /// The engine copies the tensors as it repacks them, and keeps none after this returns.
    pub fn update_from_tensors(&self, tensors: Vec<MemoryTensor>, label: Option<String>) -> Result<(), Error> {
        self.engine.call(move |runner| {
            let checkpoint = Checkpoint::of_tensors("state_dict", tensors);
            runner.engine.update_weights(&checkpoint, label).map_err(|error| update_error("weights", error))
        })
    }

    /// Loads the adapter at a path or a Hub id, in place of any other that is called `name`.
    pub fn load_adapter(&self, name: String, source: String) -> Result<(), Error> {
        self.engine.call(move |runner| {
            let checkpoint = Checkpoint::open(&source).map_err(|cause| Error::refusal(Some("lora_request"), cause))?;
            runner.engine.load_adapter(&name, &checkpoint).map_err(|error| update_error("lora_request", error))
        })
    }

    pub fn unload_adapter(&self, name: &str) {
        self.engine.service.info.adapters.remove(name);
    }

    /// Stops the engine, and returns once its memory is free.
    pub fn close(&self) {
        self.engine.stop();
    }

    fn parse(&self, path: &str, body: &[u8]) -> Result<ParsedRequest, Error> {
        guarded(|| ParsedRequest::read(&self.engine.service, path, body, self.request_bytes).map_err(Error::of_api))
    }
}

fn run_slice(runner: &mut Runner<Ticket>) -> Result<Vec<Ended>, Error> {
    let start = Instant::now();
    let mut ended = Vec::new();
    while runner.open_requests() > 0 {
        let outcomes = runner.step().map_err(engine_error)?;
        for Outcome { tag, result } in outcomes {
            let result = guarded(|| result_of(result.map_err(Error::of_api)?, tag.form, &runner.service.info));
            ended.push(Ended { index: tag.index, result });
        }
        let info = Arc::clone(&runner.service.info);
        let mut has_streams = false;
        for (tag, request, choices) in runner.open_choices().filter(|(tag, ..)| tag.form == ResultForm::Stream) {
            has_streams = true;
            let chunk = take_chunk(request, choices, false, &info);
            ended.extend(chunk.map(|chunk| Ended { index: tag.index, result: Ok(chunk) }));
        }
        if has_streams || start.elapsed() >= SLICE {
            break;
        }
    }
    Ok(ended)
}

fn engine_error(cause: EngineDead) -> Error {
    Error::fault(format!("The engine can't go on: {cause}."))
}

fn update_error(param: &str, error: UpdateError) -> Error {
    if matches!(error, UpdateError::Stopped) { Error::fault(error) } else { Error::refusal(Some(param), error) }
}
