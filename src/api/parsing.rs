//! The state of parsing one request. The memory for each costly part is charged before that part is done.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::api::ErrorKind;
use serde_json::Value;

use super::error::ApiError;
use super::images::ImageTotals;
use super::service::Service;
use crate::budget::{Budget, Charge, Purpose};
use crate::grammar::{CompileError, Grammar, Source};
use crate::text::PromptText;

/// The token limit for a text that doesn't have to fit the context, such as a long document that a client tokenizes in
/// order to split it.
pub const MAX_TOKENS: usize = 1 << 20;
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 4_000_000;
/// A text's size is limited, because tokenizing takes several hundred times that size in memory.
const MAX_TEXT_BYTES: usize = 2 << 20;
/// For a model with a long context, the limit on a text rises to this many bytes for each token of context.
const TEXT_BYTES_PER_TOKEN: usize = 8;

/// The size of a JSON text, measured without parsing it into values.
#[derive(Default)]
pub struct JsonShape {
    bytes: usize,
    values: usize,
    members: usize,
    containers: usize,
    deepest: usize,
}

impl JsonShape {
    pub fn of(json: &[u8]) -> Self {
        let mut shape = Self { bytes: json.len(), ..Self::default() };
        let mut depth = 0_usize;
        let mut in_string = false;
        let mut escaped = false;
        for &byte in json {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                _ if in_string => escaped = byte == b'\\',
                b'[' | b'{' => {
                    depth += 1;
                    shape.values += 1;
                    shape.containers += 1;
                    shape.deepest = shape.deepest.max(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.values += 1,
                b':' => shape.members += 1,
                _ => {}
            }
        }
        shape
    }

    /// Returns an upper bound on the memory that the parsed values take. It allows for a growing list or map, which
    /// briefly holds both its old and its new buffer.
    pub fn tree_bytes(&self) -> usize {
        let value = size_of::<Value>();
        2 * self.bytes + 3 * value * self.values + 2 * value * self.members + 4 * value * self.containers
    }
}

pub struct Parsing<'a> {
    pub service: &'a Service,
    pub budget: &'a Budget,
    /// The request's time in Unix seconds. The reply reports it, because a chat template may put the date in the
    /// prompt.
    pub time: i64,
    /// An id that the request has outside its body, such as its `X-Request-Id`. `/abort_requests` accepts it.
    pub alias: Option<&'a str>,
    /// In an audit, the tokens that each recorded choice claims, which are used as its prediction. They need no
    /// validation, because a draft ends before any id that is outside the vocabulary.
    pub claimed_tokens: Option<Vec<Arc<[u32]>>>,
    /// In an audit of a request that had no seed, these are the seeds that its choices report.
    pub claimed_seeds: Option<Vec<Option<u64>>>,
    /// In an audit of one span of a reply, these are the tokens that each choice's reply has before its span.
    pub resumed_tokens: Vec<Arc<[u32]>>,
    /// In an audit, these are the token counts at which the choices were aborted, or at which their spans end.
    pub breakpoints: Vec<Option<usize>>,
    pub(super) image_totals: ImageTotals,
    /// The charge for memory that stays allocated until parsing ends.
    held: RefCell<Charge>,
    values: Cell<usize>,
}

impl<'a> Parsing<'a> {
    pub(super) fn new(service: &'a Service, budget: &'a Budget) -> Self {
        let time = chrono::Utc::now().timestamp();
        Self {
            service,
            budget,
            time,
            alias: None,
            claimed_tokens: None,
            claimed_seeds: None,
            resumed_tokens: Vec::new(),
            breakpoints: Vec::new(),
            image_totals: ImageTotals::default(),
            held: RefCell::new(budget.empty_charge(Purpose::Work)),
            values: Cell::new(0),
        }
    }

    pub fn hold(&self, bytes: usize) -> Result<(), ApiError> {
        Ok(self.held.borrow_mut().grow(bytes)?)
    }

    /// Runs `work`, and then releases the memory that it held. What it returns must have a charge of its own.
    pub fn release_holds_after<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.held.borrow().bytes();
        let result = work();
        let mut held = self.held.borrow_mut();
        let added = held.bytes() - before;
        held.shrink(added);
        result
    }

    /// Checks the limits on a JSON text and charges its memory, before it is parsed. The text is either the body, or a
    /// string in the body's field `field`. All of a request's JSON texts share one limit on the number of values.
    pub fn admit_json(&self, field: &str, json: &[u8]) -> Result<(), ApiError> {
        let shape = JsonShape::of(json);
        if shape.deepest > MAX_DEPTH {
            return Err(ApiError::invalid(field, format!("is nested more than {MAX_DEPTH} deep")));
        }
        self.values.set(self.values.get() + shape.values);
        if self.values.get() > MAX_VALUES {
            let within =
                if field == "body" { String::new() } else { format!(", counting those in the text of `{field}`") };
            let message = format!("The body has more than {MAX_VALUES} JSON values{within}.");
            return Err(ApiError::new(ErrorKind::TooLarge, message));
        }
        self.hold(shape.tree_bytes())
    }

    /// Tokenizes a prompt from the request field `field`. A text that is certain to have more than `limit` tokens is
    /// refused without being tokenized.
    pub fn encode(
        &self,
        field: &str,
        prompt: &PromptText,
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<Vec<u32>, ApiError> {
        let tokenizer = &self.service.info.tokenizer;
        let context = self.service.info.capacity.max_model_len;
        let counting = self.budget.charge(Purpose::Work, tokenizer.counting_bytes(&prompt.text))?;
        if tokenizer.surely_exceeds(&prompt.text, limit) {
            return Err(ApiError::context_overflow(field, format!("more than {limit}"), context));
        }
        drop(counting);
        let bytes = prompt.text.len();
        let most = MAX_TEXT_BYTES.max(TEXT_BYTES_PER_TOKEN * context);
        if bytes > most {
            return Err(ApiError::invalid(field, format!("must be at most {most} bytes of text; got {bytes}")));
        }
        let _encoding = self.budget.charge(Purpose::Work, tokenizer.encoding_bytes(&prompt.text))?;
        let encoded = tokenizer.encode_prompt(prompt, add_special_tokens);
        let tokens = encoded.map_err(|cause| ApiError::invalid(field, format!("could not be tokenized: {cause}")))?;
        self.hold(2 * size_of_val(&tokens[..]))?;
        Ok(tokens)
    }

    /// Compiles the grammar of the request field `field`, or finds it in the tenant's cache.
    pub fn grammar(&self, field: &str, salt: &str, source: &Source) -> Result<Grammar, ApiError> {
        let budget = self.budget;
        let grammars = &self.service.info.grammars;
        let charge = |bytes| budget.charge(Purpose::Work, bytes).map(|charge| Box::new(charge) as _);
        grammars.get(budget.tenant(), salt, source, budget.grammar_cache_limit(), charge).map_err(|cause| match cause {
            CompileError::Memory(shortage) => shortage.into(),
            _ => {
                let problem = format!("can't be enforced: {}", cause.to_string().trim_end_matches('.'));
                ApiError::invalid(field, problem).with_code("invalid_grammar")
            }
        })
    }
}
