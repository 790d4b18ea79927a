//! A drafter's embedding and head. It uses the target's unless it has its own.

use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::blocks::Loader;
use crate::model::network::Network;

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// For each row of a reduced LM head, this tensor holds the target's token id minus the row's index.
const OFFSETS: &str = "d2t";

pub struct Vocabulary<B: Backend> {
    embedding: Option<B::Matrix>,
    head: Option<B::Matrix>,
    /// For each of the target's ids, its row in a smaller head, or -1.
    pub columns: Option<B::Vector>,
}

impl<B: Backend> Vocabulary<B> {
    /// Loads the tables that the drafter has. `target` is the shape of the target's embedding and LM head.
    pub fn load(loader: &mut Loader<B>, head_rows: usize, target: [usize; 2]) -> Result<Self, LoadError> {
        let [stride, _] = target;
        let hidden = loader.hidden;
        let weights = loader.weights;
        let mut table = |name, rows| {
            (weights.has(name) || [rows, hidden] != target).then(|| loader.table(name, rows, hidden)).transpose()
        };
        let embedding = table(EMBEDDING, stride)?;
        let head = table(HEAD, head_rows)?;
        if head_rows == stride && !weights.has(OFFSETS) {
            return Ok(Self { embedding, head, columns: None });
        }
        let mut columns = vec![-1.0; stride];
        for (row, &offset) in loader.codes(OFFSETS, "I64", &[head_rows])?.as_chunks().0.iter().enumerate() {
            let id = row.checked_add_signed(i64::from_le_bytes(offset) as isize).filter(|&id| id < stride);
            let id = id.ok_or_else(|| weights.error(OFFSETS, format!("entry {row} names no token")))?;
            columns[id] = row as f32;
        }
        Ok(Self { embedding, head, columns: Some(loader.backend.load_vector(columns)?) })
    }

    pub fn tables<'a>(&'a self, target: &'a Network<B>) -> Tables<'a, B> {
        Tables {
            embedding: self.embedding.as_ref().unwrap_or(&target.embedding),
            head: self.head.as_ref().unwrap_or(target.head()),
        }
    }
}

pub struct Tables<'a, B: Backend> {
    pub embedding: &'a B::Matrix,
    pub head: &'a B::Matrix,
}
