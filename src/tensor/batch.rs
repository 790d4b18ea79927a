//! The rows of one forward pass, and where their keys and values live.

use std::ops::Range;

use super::page_table::{PageTable, StateSlots};

/// The number of positions in one page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

pub type PageId = u32;

/// A row's time, height and width, for a RoPE that has several axes. All three are equal for text.
pub type Coordinates = [usize; 3];

/// Returns the cache slot of a sequence's `position`: its page times [`PAGE_TOKENS`], plus its offset in the page.
pub fn cache_slot(pages: &[PageId], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl HeadShape {
    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Returns the width of a fused QKV row, which holds the queries, then the keys, then the values.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

/// How cached keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum KvDtype {
    #[default]
    F32,
    F16,
    /// 16-bit integers, with a scale for each key and each value; only on a CPU
    I16,
}

impl KvDtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::I16 => 2,
        }
    }

    /// Returns the name used on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::I16 => "i16",
        }
    }

    pub fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::I16 => "int16",
        }
    }
}

/// One sequence's consecutive rows.
pub struct Segment {
    pub rows: Range<usize>,
    pub first_position: usize,
    /// The number of positions just before `first_position` that hold the drafter's own rows from the same step.
    pub drafts_before: usize,
    pub state: StateSlots,
    /// The ranges of positions whose rows may attend to each other in both directions.
    pub bidirectional: Vec<Range<usize>>,
    page_table: Range<usize>,
    windows: Vec<Vec<PageId>>,
}

/// The rows of every sequence in one forward pass, as flat lists. The lists keep their allocations from step to step.
#[derive(Default)]
pub struct Batch {
    tokens: Vec<u32>,
    positions: Vec<usize>,
    coordinates: Vec<Coordinates>,
    uses_long_rope: Vec<bool>,
    cache_slots: Vec<usize>,
    segments: Vec<Segment>,
    page_tables: Vec<PageId>,
    head_slots: Vec<usize>,
    image_rows: Vec<usize>,
    image_features: Vec<f32>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.uses_long_rope.clear();
        self.cache_slots.clear();
        self.segments.clear();
        self.page_tables.clear();
        self.head_slots.clear();
        self.coordinates.clear();
        self.image_rows.clear();
        self.image_features.clear();
    }

    /// Adds a sequence's `tokens`, starting at `first_position`. Returns the rows of logits that belong to the last
    /// `head_rows` of those tokens.
    ///
    /// `pages` covers the sequence from position zero. No other sequence may write to a page that this one writes to.
    pub fn push(
        &mut self,
        tokens: impl IntoIterator<Item = u32>,
        first_position: usize,
        pages: &[PageId],
        head_rows: usize,
    ) -> Range<usize> {
        let first_row = self.tokens.len();
        self.tokens.extend(tokens);
        let rows = first_row..self.tokens.len();
        assert!(head_rows <= rows.len());
        for position in first_position..first_position + rows.len() {
            self.positions.push(position);
            self.coordinates.push([position; 3]);
            self.uses_long_rope.push(false);
            self.cache_slots.push(cache_slot(pages, position));
        }
        self.head_slots.extend(&self.cache_slots[rows.end - head_rows..]);
        let page_table = self.page_tables.len()..self.page_tables.len() + pages.len();
        self.page_tables.extend(pages);
        self.segments.push(Segment {
            rows,
            first_position,
            drafts_before: 0,
            state: StateSlots::default(),
            bidirectional: Vec::new(),
            page_table,
            windows: Vec::new(),
        });
        self.head_slots.len() - head_rows..self.head_slots.len()
    }

    /// Like [`Self::push`], for a sequence that may also have sliding-window page tables and a recurrent state.
    pub fn push_paged(
        &mut self,
        tokens: impl IntoIterator<Item = u32>,
        first_position: usize,
        page_table: &PageTable,
        head_rows: usize,
    ) -> Range<usize> {
        let logit_rows = self.push(tokens, first_position, &page_table.pages, head_rows);
        let segment = self.segments.last_mut().expect("it was just added");
        segment.windows = page_table.windows.clone();
        segment.state = page_table.state.clone();
        self.uses_long_rope[segment.rows.clone()].fill(page_table.uses_long_rope);
        for coordinates in &mut self.coordinates[segment.rows.clone()] {
            *coordinates = coordinates.map(|position| position.saturating_sub(page_table.rope_shift));
        }
        logit_rows
    }

    /// Lets the last segment's rows at `positions` attend to each other in both directions.
    pub fn set_bidirectional(&mut self, positions: Range<usize>) {
        self.segments.last_mut().expect("the rows were added").bidirectional.push(positions);
    }

    /// Makes `features` the input of `rows`, in place of their tokens' embeddings.
    pub fn set_image_features(&mut self, rows: Range<usize>, features: &[f32]) {
        self.image_rows.extend(rows);
        self.image_features.extend_from_slice(features);
    }

    /// Returns the rows whose input is an image's features, and those features.
    pub fn images(&self) -> (&[usize], &[f32]) {
        (&self.image_rows, &self.image_features)
    }

    pub fn coordinates(&self) -> &[Coordinates] {
        &self.coordinates
    }

    pub fn coordinates_mut(&mut self) -> &mut [Coordinates] {
        &mut self.coordinates
    }

    /// Adds one row for a drafter. The drafter has already written `drafts_before` rows, starting at position `anchor`.
    pub fn push_draft(&mut self, token: u32, anchor: usize, drafts_before: usize, pages: &[PageId]) {
        self.push([token], anchor + drafts_before, pages, 1);
        self.segments.last_mut().expect("it was just added").drafts_before = drafts_before;
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn positions(&self) -> &[usize] {
        &self.positions
    }

    /// Returns for each row whether it is rotated with LongRoPE's long factors.
    pub fn uses_long_rope(&self) -> &[bool] {
        &self.uses_long_rope
    }

    /// Returns each row's [`cache_slot`].
    pub fn cache_slots(&self) -> &[usize] {
        &self.cache_slots
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn pages(&self, segment: &Segment) -> &[PageId] {
        &self.page_tables[segment.page_table.clone()]
    }

    /// Returns the sliding-window page table with the index `window`, or the main page table for `None`.
    pub fn table<'a>(&'a self, segment: &'a Segment, window: Option<usize>) -> &'a [PageId] {
        window.map_or(self.pages(segment), |window| &segment.windows[window])
    }

    /// Returns the cache slots of the rows that go through the LM head.
    pub fn head_slots(&self) -> &[usize] {
        &self.head_slots
    }
}
