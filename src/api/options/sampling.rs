//! The fields that say how tokens are chosen.

use schemars::json_schema;

use crate::api::error::shown;
use crate::api::parsing::MAX_TOKENS;
use crate::api::reading::{
    Count, Field, FromField, Integer, Lazy, List, Number, Positive, Result, Text, TokenIds, UNLIMITED, inline_schema,
    request_type,
};
use crate::engine::SampledTokens;
use crate::sampling::SamplingParams;

/// The most choices in a request, which is its number of prompts times `n`.
pub const MAX_CHOICES: usize = 4096;
/// A seed that the server picks is below this limit, so that any JSON parser reads it exactly.
const RANDOM_SEED_LIMIT: u64 = 1 << 53;

pub fn random_seed() -> u64 {
    rand::random_range(0..RANDOM_SEED_LIMIT)
}

pub type MaxTokens = Count<0, { SampledTokens::REST_OF_CONTEXT }>;

request_type! {
    pub struct SamplingFields<'a> {
        n: Option<Lazy<'a, Count<1, MAX_CHOICES>>>,
        #[schemars(skip)]
        best_of: Option<Field<'a>>,
        min_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The sampling temperature, where 0 is greedy.
        temperature: Option<Number<0, 2>>,
        top_p: Option<Positive<1>>,
        /// Only this many of the likeliest tokens may be sampled. 0 or -1 sets no limit.
        top_k: Option<Integer<-1, { i64::MAX as i128 }>>,
        min_p: Option<Number<0, 1>>,
        /// The seed for sampling, where -1 picks a random one. The same seed gives a bit-identical reply.
        seed: Option<Integer<{ i64::MIN as i128 }, { u64::MAX as i128 }>>,
        repetition_penalty: Option<Positive<100>>,
        frequency_penalty: Option<Number<-2, 2>>,
        presence_penalty: Option<Number<-2, 2>>,
        /// Maps token ids to their biases.
        logit_bias: Option<LogitBias>,
        allowed_token_ids: Option<Lazy<'a, TokenIds<1, UNLIMITED>>>,
        /// The token that would complete one of these words in the reply can't be chosen.
        bad_words: Option<List<BadWord<'a>, 0, 256>>,
    }
    refuses [
        "logits_processors", "prompt_embeds",
        "use_beam_search", "repetition_detection",
        "trace_decode_token_ids", "watermarking",
    ]
}

type BadWord<'a> = Lazy<'a, Text<'a, 256>>;

/// Returns the token sequences that stand for a word, as vLLM does. They are the word by itself, and the word after a
/// space if the space only changes its first token.
fn spellings(word: &BadWord) -> Result<Vec<Vec<u32>>> {
    let field = &word.field;
    let text = word.get()?.0.trim_start();
    let encode = |text: String| field.parsing.encode(field.path(), &text.into(), false, MAX_TOKENS);
    let alone = encode(text.to_owned())?;
    if alone.is_empty() {
        return Err(field.must_be("a word of at least one token"));
    }
    let after_space = encode(format!(" {text}"))?;
    if after_space.len() == alone.len() && after_space[0] != alone[0] {
        Ok(vec![alone, after_space])
    } else {
        Ok(vec![alone])
    }
}

type Bias = Number<-100, 100>;

struct LogitBias(Vec<(u32, f32)>);

impl FromField<'_> for LogitBias {
    fn read(field: Field) -> Result<Self> {
        let biases = field.object()?;
        let vocabulary = field.service.tokens().vocabulary();
        let mut pairs = Vec::new();
        field.check_count(biases.len(), 0..=vocabulary)?;
        // Only an id's canonical decimal form is accepted, so that keys such as "7" and "07" can't bias one token
        // twice.
        let id_of =
            |key: &String| key.parse::<u32>().ok().filter(|&id| (id as usize) < vocabulary && id.to_string() == *key);
        for key in biases.keys() {
            let Some(id) = id_of(key) else {
                let got = shown(&biases.keys().filter(|key| id_of(key).is_none()).take(8).cloned().collect());
                return Err(field
                    .invalid(format!("keys must be token ids below {vocabulary}, the vocabulary's size; got {got}")));
            };
            if let Some(bias) = field.member::<Option<Bias>>(key)? {
                pairs.push((id, bias.0));
            }
        }
        // The sampler merges the biases by id with a row's other logit adjustments, which is fast if they are sorted.
        pairs.sort_unstable_by_key(|&(id, _)| id);
        Ok(Self(pairs))
    }
}

inline_schema!(impl [] LogitBias, |generator| json_schema!({
    "type": "object",
    "patternProperties": {"^(0|[1-9][0-9]*)$": generator.subschema_for::<Bias>()},
    "additionalProperties": false,
}));

impl SamplingFields<'_> {
    pub fn is_greedy(&self) -> bool {
        self.temperature.as_ref().is_some_and(|temperature| temperature.0 == 0.0)
    }

    pub fn given_seed(&self) -> Option<u64> {
        self.seed.as_ref().filter(|seed| seed.0 != -1).map(|seed| seed.0 as u64)
    }

    pub fn choices_per_prompt(&self, prompts: usize) -> Result<usize> {
        let choices = self.n.as_ref().map_or(Ok(1), |n| n.at_most(MAX_CHOICES / prompts))?;
        match &self.best_of {
            Some(best_of) if *best_of.value != choices => Err(best_of.unsupported()),
            _ => Ok(choices),
        }
    }

    /// Returns the sampler's parameters. The `ending_ids` are forbidden until `min_tokens` have been generated.
    pub fn into_params(
        self,
        defaults: &SamplingParams,
        max_tokens: usize,
        ending_ids: Vec<u32>,
        suppressed_ids: &[u32],
    ) -> Result<SamplingParams> {
        let seed = self.given_seed();
        let min_tokens = self.min_tokens.map_or(Ok(0), |least| least.at_most(max_tokens))?;
        let read_allowed = |allowed: Lazy<TokenIds<_, _>>| {
            let field = &allowed.field;
            field.check_count(field.value.as_array().map_or(0, Vec::len), 0..=field.service.tokens().vocabulary())?;
            let TokenIds(ids) = allowed.get()?;
            if ids.iter().all(|id| suppressed_ids.contains(id)) {
                return Err(field.invalid("has only ids that the model's `suppress_tokens` forbids"));
            }
            let only_ends = min_tokens > 0 && ids.iter().all(|id| ending_ids.contains(id));
            if only_ends { Err(field.invalid("has only ids that `min_tokens` forbids")) } else { Ok(ids) }
        };
        let mut bad_words = Vec::new();
        for word in self.bad_words.iter().flat_map(|words| &words.0) {
            bad_words.extend(spellings(word)?);
        }
        Ok(SamplingParams {
            bad_words,
            allowed_ids: self.allowed_token_ids.map(read_allowed).transpose()?,
            logit_bias: self.logit_bias.map_or_else(Vec::new, |bias| bias.0),
            min_tokens,
            ending_ids,
            suppressed_ids: suppressed_ids.to_vec(),
            repetition_penalty: (self.repetition_penalty)
                .map_or(defaults.repetition_penalty, |penalty| (penalty.0 as f32).max(f32::MIN_POSITIVE)),
            frequency_penalty: self.frequency_penalty.map_or(0.0, |penalty| penalty.0),
            presence_penalty: self.presence_penalty.map_or(0.0, |penalty| penalty.0),
            temperature: self.temperature.map_or(defaults.temperature, |temperature| temperature.0),
            min_p: self.min_p.map_or(defaults.min_p, |p| p.0),
            top_k: self.top_k.map_or(defaults.top_k, |Integer(k)| (k > 0).then_some(k as usize)),
            top_p: self.top_p.map_or(defaults.top_p, |p| p.0),
            seed: seed.unwrap_or_else(random_seed),
        })
    }
}
