//! The fields with which a request asks for its prompt to be cut.

use crate::api::error::ApiError;
use crate::api::reading::{Integer, Result, keywords, request_type};

request_type! {
    pub struct TruncationFields {
        /// Truncates the prompt to this many tokens. With -1, it keeps as many as leave room for the reply.
        truncate_prompt_tokens: Option<Integer<-1, { u32::MAX as i128 }>>,
        /// The side that `truncate_prompt_tokens` cuts off.
        pub truncation_side: Option<Side>,
    }
}

keywords! {
    pub enum Side { Left = "left", Right = "right" }
}

impl TruncationFields {
    pub fn is_asked(&self) -> bool {
        self.truncate_prompt_tokens.is_some()
    }

    /// Returns how many of the prompt's tokens to keep, or `None` if the request doesn't ask for truncation.
    pub fn kept_tokens(&self, context: usize, reply_room: usize) -> Result<Option<usize>> {
        let Some(Integer(asked)) = self.truncate_prompt_tokens else { return Ok(None) };
        let kept = usize::try_from(asked).unwrap_or(context.saturating_sub(reply_room));
        if kept == 0 {
            let problem = format!(
                "leaves none of the prompt: the context has {context} tokens, and the reply may take {reply_room}"
            );
            return Err(ApiError::invalid("truncate_prompt_tokens", problem));
        }
        Ok(Some(kept))
    }
}

pub fn cuts_an_image() -> ApiError {
    ApiError::invalid("truncate_prompt_tokens", "would cut into an image; leave the image out instead")
}
