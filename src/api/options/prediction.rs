//! `prediction`: the client's guess at the reply.

use std::sync::Arc;

use super::content::Content;
use crate::api::reading::{Lazy, Result, keywords, request_type};

/// A prediction is truncated to this many bytes per token of the context length, since no reply could use more.
const BYTES_PER_TOKEN: usize = 8;

request_type! {
    pub struct Prediction<'a> {
        content: Lazy<'a, Content<'a>>,
    }
    checks { r#type: Option<PredictionType> }
}

keywords! {
    enum PredictionType { Content = "content" } else unsupported
}

impl Prediction<'_> {
    pub fn tokens(&self) -> Result<Arc<[u32]>> {
        let field = &self.content.field;
        let text = self.content.get()?.joined("");
        let end = text.floor_char_boundary(BYTES_PER_TOKEN * field.service.info.capacity.max_model_len);
        Ok(field.parsing.encode(field.path(), &text[..end].to_owned().into(), false, end)?.into())
    }
}
