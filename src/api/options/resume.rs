//! `resume_token_ids`: the tokens that a request had already generated.

use std::sync::Arc;

use schemars::JsonSchema;

use super::sampling::MAX_CHOICES;
use crate::api::error::ApiError;
use crate::api::reading::{Field, FromField, Lazy, List, Result, TokenIds, UNLIMITED};

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum ResumedIds {
    OfOneChoice(TokenIds<0, UNLIMITED>),
    OfEachChoice(List<TokenIds<0, UNLIMITED>, 1, MAX_CHOICES>),
}

impl FromField<'_> for ResumedIds {
    fn read(field: Field) -> Result<Self> {
        if field.value[0].is_array() {
            field.read().map(Self::OfEachChoice)
        } else {
            field.read().map(Self::OfOneChoice)
        }
    }
}

/// Returns each choice's resumed tokens, or an empty list if no choice has any.
pub fn resumed_tokens(ids: &Lazy<ResumedIds>, choices: usize) -> Result<Vec<Arc<[u32]>>> {
    let lists = match ids.get()? {
        ResumedIds::OfOneChoice(list) if list.0.is_empty() => return Ok(Vec::new()),
        ResumedIds::OfOneChoice(list) => vec![list],
        ResumedIds::OfEachChoice(List(lists)) => lists,
    };
    if lists.len() != choices {
        let problem = format!("must have a list of ids for each of the {choices} choices; got {}", lists.len());
        return Err(ApiError::invalid(ids.field.path(), problem));
    }
    if lists.iter().all(|list| list.0.is_empty()) {
        return Ok(Vec::new());
    }
    Ok(lists.into_iter().map(|list| list.0.into()).collect())
}

/// Refuses an echo in a reply that resumes. Its text would have a gap between the echo and the new tokens.
pub fn refuse_echo(resumed_tokens: &[Arc<[u32]>]) -> Result<()> {
    if resumed_tokens.is_empty() {
        return Ok(());
    }
    Err(ApiError::invalid(
        "echo",
        "can't be used beside `resume_token_ids`, since the reply's first piece has the echo",
    ))
}
