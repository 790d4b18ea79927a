//! Applies the files beside `tokenizer.json` as transformers does. They declare extra added tokens, the named special
//! tokens, and the tokenizer's class.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use crate::checkpoint::{Checkpoint, LoadError};

const FILE: &str = "tokenizer_config.json";
const DECLARED: &str = "added_tokens_decoder";
/// transformers adds missing named tokens in this order, and any others after them.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

type Fields = Map<String, Value>;

pub struct Settings {
    /// The contents of `tokenizer_config.json`, with missing entries filled in from `special_tokens_map.json`.
    pub merged: Fields,
    pub named: Fields,
}

fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// Returns the texts of `bos_token`, `eos_token` and the like.
pub fn named_in(settings: &Fields) -> Fields {
    let named = settings.iter().filter(|(name, _)| name.ends_with("_token"));
    named.filter_map(|(name, token)| Some((name.clone(), content(token)?.into()))).collect()
}

/// Reads a token that is given as its text or as an object with flags.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str, default| token[name].as_bool().unwrap_or(default);
    let special = flag("special", is_special);
    let added = AddedToken::from(content(token).filter(|text| !text.is_empty())?, special);
    let added = added.lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false));
    Some(added.single_word(flag("single_word", false)).normalized(flag("normalized", !special)))
}

impl Settings {
    /// Reads the settings and makes `tokenizer` follow them. Also returns a description of what that changed, which is
    /// empty for a checkpoint whose files agree.
    pub fn apply(
        checkpoint: &Checkpoint,
        tokenizer: &mut Tokenizer,
        is_tekken: bool,
    ) -> Result<(Self, String), LoadError> {
        let config: Fields = checkpoint.json(FILE)?.unwrap_or_default();
        let map: Fields = checkpoint.json("special_tokens_map.json")?.unwrap_or_default();
        let mut merged = config.clone();
        let mut effective = config;
        for (name, token) in &map {
            merged.entry(name).or_insert(token.clone());
        }
        if checkpoint.gguf_architecture().is_some() {
            return Ok((Self { named: named_in(&merged), merged }, String::new()));
        }
        let fail = |cause: String| checkpoint.error(FILE, cause);
        let is_set = |key: &&str| effective.get(*key).is_some_and(|value| !value.is_null() && *value != false);
        if let Some(key) = ["fast_tokenizer_files", "split_special_tokens"].into_iter().find(is_set) {
            return Err(fail(format!("`{key}` is not supported")));
        }

        // `special_tokens_map.json` and `added_tokens.json` are legacy files, used only without `added_tokens_decoder`.
        let declared: BTreeMap<u32, AddedToken> = if let Some(list) = effective.get(DECLARED) {
            let by_id =
                BTreeMap::<u32, Value>::deserialize(list).map_err(|error| fail(format!("`{DECLARED}`: {error}")))?;
            by_id.into_iter().filter_map(|(id, token)| Some((id, added_token(&token, false)?))).collect()
        } else {
            effective.extend(map);
            let ids: BTreeMap<String, u32> = checkpoint.json("added_tokens.json")?.unwrap_or_default();
            let known = tokenizer.get_added_tokens_decoder();
            let special = special_tokens(&effective);
            let token = |text: String| AddedToken::from(&text, special.iter().any(|token| token.content == text));
            ids.into_iter().filter(|(_, id)| !known.contains_key(id)).map(|(text, id)| (id, token(text))).collect()
        };
        let model_config = checkpoint.json::<Value>("config.json")?.unwrap_or_default();
        let class = if is_tekken { Class::Tekken } else { Class::find(&effective, &model_config) };
        let mut changes = class.apply(tokenizer, &mut effective).map_err(|error| fail(error.to_string()))?;
        changes += &add_tokens(tokenizer, declared, special_tokens(&effective)).map_err(fail)?;

        let mut named = named_in(&effective);
        if let Some(extra) = effective.get("extra_special_tokens").and_then(Value::as_object) {
            named.extend(named_in(extra));
        }
        Ok((Self { merged, named }, changes))
    }
}

/// Returns the named and the listed special tokens, in the order in which transformers adds them.
fn special_tokens(settings: &Fields) -> Vec<AddedToken> {
    let usual = USUAL_NAMES.iter().filter_map(|name| settings.get(*name));
    let others = settings.iter().filter(|(name, _)| name.ends_with("_token")).map(|(_, token)| token);
    let lists = ["extra_special_tokens", "additional_special_tokens"].into_iter().filter_map(|key| settings.get(key));
    let listed = lists.flat_map(|list| {
        list.as_array().into_iter().flatten().chain(list.as_object().into_iter().flat_map(Map::values))
    });
    usual.chain(others).chain(listed).filter_map(|token| added_token(token, true)).collect()
}

/// Adds the `declared` tokens that `tokenizer.json` lacks or flags differently, and any missing `special` tokens.
fn add_tokens(
    tokenizer: &mut Tokenizer,
    declared: BTreeMap<u32, AddedToken>,
    special: Vec<AddedToken>,
) -> Result<String, String> {
    let known = tokenizer.get_added_tokens_decoder();
    let normalizes = tokenizer.get_normalizer().is_some();
    let is_known = |id: &u32, token: &AddedToken| {
        known.get(id).is_some_and(|known| {
            *known == token.clone().normalized(if normalizes { token.normalized } else { known.normalized })
        })
    };
    let mut new: Vec<_> =
        declared.into_iter().filter(|(id, token)| !is_known(id, token)).map(|(id, token)| (Some(id), token)).collect();
    for token in special {
        if known.values().chain(new.iter().map(|(_, token)| token)).all(|other| other.content != token.content) {
            new.push((None, token));
        }
    }
    if new.is_empty() {
        return Ok(String::new());
    }
    tokenizer.add_tokens(new.iter().map(|(_, token)| token.clone())).map_err(|error| error.to_string())?;
    for (wanted, AddedToken { content, .. }) in &new {
        let id = tokenizer.token_to_id(content).unwrap_or(u32::MAX);
        // transformers would silently use the other id, although the model was trained with the declared one.
        if let Some(wanted) = wanted.filter(|&wanted| wanted != id) {
            return Err(format!(
                "the token {content:?} is declared with the id {wanted}, but tokenizer.json gives it {id}"
            ));
        }
    }
    Ok(json!(new).to_string())
}
