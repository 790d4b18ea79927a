//! Runs a grammar over a vocabulary of single bytes and a few longer tokens.

use std::sync::{Arc, LazyLock};

use llguidance::ParserFactory;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use super::key_order;
use crate::grammar::cfg::{Budget, Cfg};
use crate::grammar::distinct::TokenClasses;
use crate::grammar::matcher::Matcher;
use crate::grammar::{Frame, Json, JsonSpacing, Source};

/// Real vocabularies have such tokens, which end one member and begin the next.
const LONG_TOKENS: [&str; 12] =
    ["\",\"", "\",", "\"]", "[\"", "\"a\"", "],[", "[],[]", "},{", "1,1", "[1,", "10", "\\u00"];
const END: u32 = 256 + LONG_TOKENS.len() as u32;

static VOCABULARY: LazyLock<TokEnv> = LazyLock::new(|| {
    let bytes = (0..=u8::MAX).map(|byte| if byte == TokTrie::SPECIAL_TOKEN_MARKER { Vec::new() } else { vec![byte] });
    let words = Vec::from_iter(bytes.chain(LONG_TOKENS.map(Vec::from)).chain([b"\xff<end>".to_vec()]));
    Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(END + 1, END), &words)))
});

pub struct Recognizer {
    fresh: Matcher,
    classes: TokenClasses,
}

impl Recognizer {
    fn new(grammar: GrammarInit, has_distinct_members: bool) -> Result<Self, String> {
        static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
            let mut factory = ParserFactory::new(&VOCABULARY, Default::default(), &[]).unwrap();
            crate::grammar::compiler::set_limits(&mut factory);
            factory
        });
        let parser = FACTORY.create_parser_from_init_default(grammar).map_err(|error| error.to_string())?;
        let recognizer = Self { fresh: Matcher::new(parser, has_distinct_members), classes: TokenClasses::default() };
        // The server also refuses a grammar whose first mask fails.
        recognizer.allowed(&mut recognizer.fresh.clone())?;
        Ok(recognizer)
    }

    fn compiled(source: Source) -> Result<Self, String> {
        let text = source.text()?;
        let frame = match source {
            Source::Json(json) => json.into(),
            Source::Framed(frame) => frame,
            _ => return Self::new(GrammarInit::Serialized(TopLevelGrammar::from_lark(text)), false),
        };
        let budget = Budget::new(crate::grammar::compiler::most_work(text.len()));
        let mut cfg = Cfg::new(&budget)?;
        let start = Frame::write(&frame, &mut cfg, &budget)?;
        let has_distinct_members = cfg.has_distinct_members;
        Self::new(cfg.finish(start)?, has_distinct_members)
    }

    pub fn of_source(source: Source) -> Self {
        Self::compiled(source).unwrap()
    }

    pub fn of_schema(schema: &Value, spacing: JsonSpacing) -> Result<Self, String> {
        Self::compiled(Source::Json(Json::new(schema.clone(), spacing)))
    }

    fn allowed(&self, matcher: &mut Matcher) -> Result<Vec<u32>, String> {
        let mut mask = Vec::new();
        // The engine asks for these after every token, which moves the parser ahead of the text.
        matcher.forced_tokens();
        matcher.write_mask(&self.classes, END as usize / 32 + 1, &mut mask).map_err(|error| error.to_string())?;
        Ok((0..=END).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect())
    }

    /// Returns true if the masks allow `text`, byte by byte, and then the end.
    pub fn takes(&self, text: &str) -> bool {
        let mut matcher = self.fresh.clone();
        text.bytes().map(u32::from).chain([END]).all(|token| {
            let is_allowed = self.allowed(&mut matcher).is_ok_and(|allowed| allowed.contains(&token));
            matcher.advance(token);
            is_allowed
        })
    }

    /// Returns true if some order of keys and some form of numbers makes `value` a text that the grammar takes.
    pub fn can_write(&self, value: &Value) -> bool {
        let mut parser = self.fresh.parser().parser.clone();
        parser.with_recognizer(|grammar| key_order::spell(grammar, value)).is_some_and(|text| self.takes(&text))
    }

    /// Writes a random reply that prefers the bytes in `likely`. It returns `None` if the reply doesn't end in time, and
    /// an error if it reaches a place where nothing is allowed.
    pub fn sample(&self, rng: &mut ChaCha8Rng, likely: &str, max_tokens: usize) -> Result<Option<String>, String> {
        let mut matcher = self.fresh.clone();
        let mut text = Vec::new();
        for _ in 0..max_tokens {
            let dead_end = |cause: &str| format!("{cause} after {}", String::from_utf8_lossy(&text));
            let allowed = self.allowed(&mut matcher).map_err(|cause| dead_end(&cause))?;
            let preferred = Vec::from_iter(
                allowed.iter().copied().filter(|&id| id > 255 || likely.as_bytes().contains(&(id as u8))),
            );
            let choices = if preferred.is_empty() || rng.random_ratio(1, 8) { &allowed } else { &preferred };
            let token = *choices.choose(rng).ok_or_else(|| dead_end("nothing fits"))?;
            if token == END {
                return Ok(Some(String::from_utf8(text).unwrap()));
            }
            text.extend(VOCABULARY.tok_trie().token(token));
            matcher.advance(token);
        }
        Ok(None)
    }
}

/// Returns an equivalent schema in which no object is closed by default.
pub fn opened(schema: &Value) -> Value {
    let Value::Object(keywords) = schema else {
        return schema.as_array().map_or_else(|| schema.clone(), |items| items.iter().map(opened).collect());
    };
    let mut result = keywords.clone();
    for (keyword, value) in &mut result {
        match (keyword.as_str(), &mut *value) {
            ("const" | "enum", _) => {}
            (
                "properties" | "patternProperties" | "$defs" | "definitions" | "dependencies" | "dependentSchemas",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(|inner| *inner = opened(inner));
            }
            _ => *value = opened(value),
        }
    }
    if result.contains_key("properties") {
        result.entry("additionalProperties").or_insert(true.into());
    }
    result.into()
}
