//! How a batch of logits is cut into rows, and why a row can fail to give a token.

use crate::grammar::GrammarError;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RowError {
    #[error("the head of {model} has {stride} rows, fewer than the {vocabulary} ids of its tokenizer")]
    NarrowStride { model: String, stride: usize, vocabulary: usize },
    #[error("a batch of {rows} rows of {stride} logits holds only {values} values")]
    ShortBatch { rows: usize, stride: usize, values: usize },
    #[error("row {row} was asked of a batch of {rows} rows")]
    NoSuchRow { row: usize, rows: usize },
    #[error("the model produced logits that are not finite")]
    NotFinite,
    #[error("the grammar, `allowed_token_ids` and `min_tokens` together leave no token to choose")]
    NothingAllowed,
    #[error("the grammar can't go on: {0}")]
    Grammar(#[from] GrammarError),
}

/// The shape of a row of logits. The LM head may have more outputs than the tokenizer has ids. Rows lie `stride` values
/// apart, and only the first `vocabulary` values of a row can be sampled.
#[derive(Clone, Copy, Debug)]
pub struct RowLayout {
    vocabulary: usize,
    stride: usize,
}

impl RowLayout {
    pub fn new(model: &str, vocabulary: usize, stride: usize) -> Result<Self, RowError> {
        if stride < vocabulary {
            return Err(RowError::NarrowStride { model: model.to_owned(), stride, vocabulary });
        }
        Ok(Self { vocabulary, stride })
    }

    pub fn vocabulary(self) -> usize {
        self.vocabulary
    }

    pub fn stride(self) -> usize {
        self.stride
    }
}
