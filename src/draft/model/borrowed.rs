//! A copy of the target reads the target's keys and values. It has no prompt to run and never falls behind, and the
//! error of its quantization doesn't build up over the context.

use std::collections::HashMap;
use std::ops::Range;

use super::Pages;
use crate::backend::Backend;
use crate::draft::seam::{DraftRequest, Job};
use crate::model::Decoder;
use crate::scheduler::SequenceId;
use crate::tensor::{Batch, PAGE_TOKENS, PageId};

pub struct Borrowed {
    spare: Range<PageId>,
    /// Those that this step hasn't used.
    unused: Range<PageId>,
    /// The target's full pages, and then spare ones.
    tables: HashMap<SequenceId, Vec<PageId>>,
}

impl Borrowed {
    pub fn new(spare: Range<PageId>) -> Self {
        Self { unused: spare.clone(), spare, tables: HashMap::new() }
    }
}

impl Pages for Borrowed {
    const DRAFTER: &str = "self";

    fn backlog(&mut self, request: &DraftRequest) -> Option<usize> {
        (request.computed + 1 == request.tokens.len()).then_some(1)
    }

    fn begin(&mut self) {
        self.unused = self.spare.clone();
        self.tables.clear();
    }

    fn feed<B: Backend>(&mut self, target: &mut Decoder<B>, job: &Job, batch: &mut Batch) -> bool {
        let (&DraftRequest { id, tokens, computed, pages, .. }, drafted) = (job.request, &job.draft.tokens);
        let position = computed + drafted.len();
        let table = self.tables.entry(id).or_insert_with(|| pages[..computed / PAGE_TOKENS].to_vec());
        if table.len() == position / PAGE_TOKENS {
            let Some(page) = self.unused.next() else { return false };
            if !position.is_multiple_of(PAGE_TOKENS) {
                target.copy_to_spare_page(pages[table.len()], page);
            }
            table.push(page);
        }
        batch.push([*drafted.last().unwrap_or(&tokens[computed])], position, table, 1);
        true
    }
}
