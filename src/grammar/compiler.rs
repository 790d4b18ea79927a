//! Compiles grammars within limits, and caches each tenant's most recent ones.

use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dashmap::DashMap;
use llguidance::ParserFactory;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::TokEnv;
use sha2::{Digest, Sha256};

use super::cfg::{Budget, Cfg, WORK_BYTES};
use super::constraint::{Alphabet, Charged, Compiled, Grammar};
use super::distinct::TokenClasses;
use super::expansion::longest_definition;
use super::frame::Frame;
use super::matcher::{Matcher, short_cause};
use super::size::{compiled_bytes, compiling_bytes, copy_bytes};
use super::source::{MAX_SOURCE_BYTES, Source};
use super::vocabulary::Vocabulary;
use crate::host;
use crate::text::Tokenizer;

const MAX_EXPANDED_BYTES: usize = 4 << 20;
const MAX_SYMBOLS: usize = 100_000;
/// Each lexer state takes a kilobyte or two in every sequence.
const MAX_LEXER_STATES: usize = 100_000;
/// Recursive GBNF is parsed character by character. This many parser items take about 15 ms, like the lexer's own
/// limit.
const MAX_ITEMS_PER_MASK: usize = 300_000;
const MAX_ITEMS_PER_POSITION: usize = 12_000;
/// This is twice llguidance's default, because a pattern in JSON has to allow for escapes.
const LEXER_FUEL: u64 = 2_000_000;
/// The compiler needs a deep stack: it recurses along references, and the largest source can chain tens of thousands.
const STACK_BYTES: usize = 512 << 20;
/// A schema first gets the work that its size suggests. If that isn't enough, it gets this much more, and is charged for it.
const FURTHER_WORK: usize = 6_400_000;
/// A schema's grammar takes as much memory as a Lark grammar with this many bytes for each symbol.
const SOURCE_BYTES_PER_SYMBOL: usize = 8;
const CACHED_PER_TENANT: usize = 32;

type Cached = VecDeque<([u8; 32], Arc<Compiled>)>;

/// Says why a grammar can't be enforced, in terms of what the user wrote.
#[derive(Debug, thiserror::Error)]
pub enum CompileError<Shortage> {
    /// The source is malformed, too large, or uses something that no grammar can enforce.
    #[error("{0}")]
    Source(String),
    #[error("{0}")]
    Compiler(String),
    #[error(transparent)]
    Memory(Shortage),
}

/// A model's grammar compiler and its cache. `Tenant` separates the users who must not learn of each other's grammars.
pub struct Grammars<Tenant> {
    tokenizer: Arc<Tokenizer>,
    markers: Vec<u32>,
    alphabet: Arc<Alphabet>,
    /// The factory is built only when the first grammar comes, since that takes a moment and some memory.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// Each tenant's most recently used grammar comes last.
    cache: DashMap<Tenant, Cached>,
}

impl<Tenant: Eq + Hash + Send + Sync> Grammars<Tenant> {
    /// `markers` are tokens that a grammar's plain text must never match, in addition to the special tokens.
    pub fn new(tokenizer: Arc<Tokenizer>, end_ids: Vec<u32>, markers: Vec<u32>) -> Self {
        let tokens = Arc::clone(tokenizer.bytes());
        let is_space = |&id: &u32| tokens.is_blank(id) && !tokens.bytes(id).is_empty();
        let blank_ids = (0..tokens.vocabulary() as u32).filter(is_space).collect();
        let alphabet = Arc::new(Alphabet {
            tokens,
            end_ids,
            blank_ids,
            overrunning_ids: OnceLock::new(),
            classes: TokenClasses::default(),
        });
        Self { tokenizer, markers, alphabet, factory: OnceLock::new(), cache: DashMap::new() }
    }

    /// Returns the grammar from the cache, or compiles it. Compiling may take long, so call this neither on an async
    /// thread nor on the engine's thread.
    ///
    /// `charge` is called to reserve memory, first for compiling and then for the result. The result stays charged
    /// while any request or the cache holds it. The tenant's cache is trimmed to `cache_bytes`.
    pub fn get<Shortage>(
        &self,
        tenant: Tenant,
        salt: &str,
        source: &Source,
        cache_bytes: usize,
        charge: impl Fn(usize) -> Result<Charged, Shortage>,
    ) -> Result<Grammar, CompileError<Shortage>> {
        let charge = |bytes| charge(bytes).map_err(CompileError::Memory);
        let translating = charge(source.translating_bytes())?;
        let text = source.text().map_err(CompileError::Source)?;
        drop(translating);
        let key = Sha256::new_with_prefix(Sha256::digest(salt)).chain_update([u8::from(source.has_schema())]);
        let key: [u8; 32] = key.chain_update(&text).finalize().into();
        let cached = self.cache.get(&tenant).and_then(|latest| latest.iter().find(|(known, _)| *known == key).cloned());
        let (compiled, compile_time) = match cached {
            Some((_, compiled)) => (compiled, None),
            None => {
                let mut time = Duration::ZERO;
                let compiled = match source {
                    Source::Json(json) => self.build_frame(&json.clone().into(), text.len(), &mut time, charge),
                    Source::Framed(frame) => self.build_frame(frame, text.len(), &mut time, charge),
                    _ => self.build_lark(source, text, &mut time, charge),
                };
                (Arc::new(compiled?), Some(time))
            }
        };

        let mut latest = self.cache.entry(tenant).or_default();
        latest.retain(|(known, _)| *known != key);
        if compiled.bytes <= cache_bytes {
            latest.push_back((key, Arc::clone(&compiled)));
        }
        while latest.len() > CACHED_PER_TENANT || latest.iter().map(|(_, kept)| kept.bytes).sum::<usize>() > cache_bytes
        {
            latest.pop_front();
        }
        Ok(Grammar { compiled, alphabet: Arc::clone(&self.alphabet), compile_time })
    }

    pub fn forget_tenant(&self, tenant: &Tenant) {
        self.cache.remove(tenant);
    }

    fn build_lark<Shortage>(
        &self,
        source: &Source,
        lark: String,
        time: &mut Duration,
        charge: impl Fn(usize) -> Result<Charged, CompileError<Shortage>>,
    ) -> Result<Compiled, CompileError<Shortage>> {
        let source_bytes = lark.len();
        let explain = |error: String| CompileError::Compiler(source.explain(&error));
        let _scanning = charge(compiling_bytes(source_bytes, 0))?;
        let expanded_bytes = on_a_deep_stack(time, || check_expansion(&lark)).map_err(explain)?;
        let _compiling = charge(compiling_bytes(0, expanded_bytes) - compiling_bytes(0, 0))?;
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark));
        let fresh = on_a_deep_stack(time, || self.compile(grammar, false)).map_err(explain)?;
        finish(fresh, source_bytes, charge)
    }

    fn build_frame<Shortage>(
        &self,
        frame: &Frame,
        text_bytes: usize,
        time: &mut Duration,
        charge: impl Fn(usize) -> Result<Charged, CompileError<Shortage>>,
    ) -> Result<Compiled, CompileError<Shortage>> {
        let mut charges = vec![charge(usual_bytes(text_bytes))?];
        let mut work = usual_bytes(text_bytes) / WORK_BYTES;
        loop {
            let mut is_exhausted = false;
            let built = on_a_deep_stack(time, || {
                let budget = Budget::new(work);
                let written = Cfg::new(&budget).and_then(|mut cfg| {
                    let start = frame.write(&mut cfg, &budget)?;
                    Ok((cfg.symbol_count(), cfg.has_distinct_members, cfg.finish(start)?))
                });
                is_exhausted = budget.left() == 0;
                let (symbols, has_distinct_members, grammar) = written?;
                Ok((symbols, self.compile(grammar, has_distinct_members).map_err(explain_limit)?))
            });
            match built {
                Ok((symbols, fresh)) => return finish(fresh, SOURCE_BYTES_PER_SYMBOL * symbols, charge),
                Err(_) if is_exhausted && charges.len() == 1 => {
                    charges.push(charge(FURTHER_WORK * WORK_BYTES)?);
                    work = most_work(text_bytes);
                }
                Err(cause) => return Err(CompileError::Source(cause)),
            }
        }
    }

    fn compile(&self, grammar: GrammarInit, has_distinct_members: bool) -> Result<Matcher, String> {
        let factory = self.factory.get_or_init(|| self.new_factory()).as_ref()?;
        let parser = factory.create_parser_from_init_default(grammar).map_err(|error| error.to_string())?;
        // A shallow clone shares the lexer, so the states that this first mask builds are ready for every sequence.
        let mut trial = Matcher::new(parser.clone(), false);
        trial.forced_tokens();
        // Some errors in a grammar appear only when the first mask is computed.
        trial.write_mask(&self.alphabet.classes, 0, &mut Vec::new()).map_err(|error| error.to_string())?;
        Ok(Matcher::new(parser, has_distinct_members))
    }

    fn new_factory(&self) -> Result<ParserFactory, String> {
        if self.alphabet.end_ids.is_empty() {
            return Err("this model has no token to end a reply with".to_owned());
        }
        let vocabulary: TokEnv =
            Arc::new(Vocabulary::new(Arc::clone(&self.tokenizer), &self.alphabet.end_ids, &self.markers));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(short_cause)?;
        set_limits(&mut factory);
        Ok(factory)
    }
}

pub(super) fn set_limits(factory: &mut ParserFactory) {
    let limits = factory.quiet().limits_mut();
    limits.max_grammar_size = MAX_SYMBOLS;
    limits.max_lexer_states = MAX_LEXER_STATES;
    limits.initial_lexer_fuel = LEXER_FUEL;
    limits.verbose_errors = false;
    limits.step_max_items = MAX_ITEMS_PER_MASK;
    limits.max_items_in_row = MAX_ITEMS_PER_POSITION;
}

/// Returns the memory that compiling schemas of this size is charged at first.
fn usual_bytes(text_bytes: usize) -> usize {
    compiling_bytes(text_bytes.min(MAX_SOURCE_BYTES), 0)
}

pub(super) fn most_work(text_bytes: usize) -> usize {
    usual_bytes(text_bytes) / WORK_BYTES + FURTHER_WORK
}

/// Restates an error in a grammar that was written from schemas. Such a grammar is well-formed, so it has met a limit.
fn explain_limit(error: String) -> String {
    let cause = short_cause(error);
    if cause.contains("lexer") || cause.contains("fuel") {
        return format!("its `pattern`, `format` and `multipleOf` keywords together pass a limit ({cause})");
    }
    cause
}

fn finish<Error>(
    fresh: Matcher,
    source_bytes: usize,
    charge: impl Fn(usize) -> Result<Charged, Error>,
) -> Result<Compiled, Error> {
    let bytes = compiled_bytes(&fresh.parser().parser, source_bytes);
    let copy_bytes = copy_bytes(&fresh.parser().parser, source_bytes);
    Ok(Compiled { _charge: charge(bytes)?, fresh: fresh.into(), bytes, copy_bytes })
}

/// Runs `work` on a thread with a large stack and the caller's priority, and adds its CPU time to `time`.
fn on_a_deep_stack<T: Send>(time: &mut Duration, work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        let working = thread.spawn_scoped(scope, || (work(), host::thread_time())).map_err(short_cause)?;
        let (result, taken) = working.join().map_err(|_| "the compiler gave up on it")?;
        *time += taken;
        result
    })
}

fn check_expansion(lark: &str) -> Result<usize, String> {
    match longest_definition(lark) {
        bytes @ ..=MAX_EXPANDED_BYTES => Ok(bytes),
        _ => Err(format!("with its terminals written out, a rule takes more than {MAX_EXPANDED_BYTES} bytes")),
    }
}
