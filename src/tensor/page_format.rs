//! The layout of a KV cache page. All pages have the same size, so that one pool serves every kind of layer.
//!
//! A page in a sequence's main table holds the final hidden states of its positions, and the keys and values of the
//! full-attention layers. Sliding-window layers have separate page tables, whose pages are freed once they fall out of
//! the window. A recurrent state is spread over a fixed number of pages.

use super::batch::{HeadShape, KvDtype, PAGE_TOKENS};

/// The least value of [`PageGroups::step_rows`].
const WINDOWED_STEP_ROWS: usize = 256;
/// A recurrent layer can log the inputs of this many draft tokens until verification accepts or rejects them.
pub const LOGGED_ROWS: usize = 16;
/// Everything in a page starts on a cache line.
const ALIGNMENT: usize = 16;

/// The shape of a Gated DeltaNet layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The convolution's kernel size. It reads this many positions, ending with the row's own.
    pub taps: usize,
    /// If set, value head `i` uses key head `i % key_heads`, as in GGUF files. Otherwise consecutive value heads share
    /// a key head.
    pub has_tiled_heads: bool,
}

impl DeltaShape {
    /// The columns of a head's state matrix are padded to a multiple of this.
    pub const COLUMN_STEP: usize = 64;

    pub fn key_head_of(&self, value_head: usize) -> usize {
        if self.has_tiled_heads {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Returns the number of the convolution's channels, which are the queries, the keys and the values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Returns the width of a row's input. It holds the channels, then each value head's decay input, and then each
    /// value head's update strength (beta).
    pub fn input_width(&self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    pub fn matrix_words(&self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(Self::COLUMN_STEP)
    }
}

/// What a model's layers store in the cache.
#[derive(Default)]
pub struct CacheNeeds {
    pub hidden: usize,
    /// The head shape and the sliding window of each layer that stores its own keys and values.
    pub attention: Vec<(HeadShape, Option<usize>)>,
    pub recurrent: Vec<DeltaShape>,
}

/// Where one layer's keys and values are in a page. Offsets and sizes are in 32-bit words.
#[derive(Clone, Copy, Debug)]
pub struct KvPlace {
    pub heads: HeadShape,
    /// The index of the layer's sliding-window page table, or `None` for the main table.
    pub table: Option<usize>,
    pub offset: usize,
}

/// A location in a recurrent state or in its log of draft inputs: an index into the list of pages, and an offset in
/// that page.
#[derive(Clone, Copy, Debug, Default)]
pub struct PageOffset {
    pub page: usize,
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub struct RecurrentPlace {
    pub shape: DeltaShape,
    /// The state matrix of each value head.
    pub matrices: Vec<PageOffset>,
    /// The convolution state: the inputs of the rows just before the state's position, oldest first.
    pub history: Vec<PageOffset>,
    /// The inputs of draft tokens that have not been verified yet.
    pub log: Vec<PageOffset>,
}

/// The pages that a sequence needs beside its main table.
#[derive(Clone, Debug, Default)]
pub struct PageGroups {
    /// The window size of each sliding-window page table.
    pub windows: Vec<usize>,
    pub state_pages: usize,
    pub log_pages: usize,
    /// The most rows of an image that must go through one step together.
    pub bidirectional_rows: usize,
}

impl PageGroups {
    /// Returns true if sequences need only their main page table.
    pub fn is_plain(&self) -> bool {
        self.windows.is_empty() && self.state_pages == 0
    }

    /// Returns the most non-draft tokens that a sequence with sliding-window layers computes in a step. This bounds the
    /// pages that it holds beyond its windows.
    pub fn step_rows(&self) -> usize {
        WINDOWED_STEP_ROWS.max(self.bidirectional_rows)
    }

    pub fn tables(&self) -> usize {
        1 + self.windows.len()
    }

    /// Returns the number of pages that is always enough to run a sequence of `positions` tokens, whether it starts
    /// from position zero or from a snapshot.
    pub fn pages_for(&self, positions: usize) -> usize {
        let whole = positions.div_ceil(PAGE_TOKENS);
        let windowed = |window: &usize| whole.min((window + self.step_rows()).div_ceil(PAGE_TOKENS) + 1);
        whole + self.windows.iter().map(windowed).sum::<usize>() + 2 * self.state_pages + self.log_pages
    }
}

#[derive(Clone, Debug)]
pub struct PageFormat {
    pub dtype: KvDtype,
    /// The width of a final hidden state. The hidden states are stored at the start of a page.
    pub hidden: usize,
    pub words: usize,
    pub kv: Vec<KvPlace>,
    pub recurrent: Vec<RecurrentPlace>,
    pub groups: PageGroups,
}

impl PageFormat {
    /// A layer whose sliding window is at least `least_whole_window` is stored like a full-attention layer, and keeps
    /// all positions.
    pub fn new(needs: &CacheNeeds, dtype: KvDtype, least_whole_window: usize) -> Self {
        let layer_words = |heads: HeadShape| heads.kv_heads * Self::head_words(heads, dtype);
        let window_of = |window: Option<usize>| window.filter(|&window| window < least_whole_window);
        let whole = needs.attention.iter().filter(|(_, window)| window_of(*window).is_none());
        let main = PAGE_TOKENS * needs.hidden + whole.map(|(heads, _)| layer_words(*heads)).sum::<usize>();
        let kv_pieces = needs.attention.iter().map(|(heads, _)| layer_words(*heads));
        let state_pieces = needs.recurrent.iter().flat_map(|shape| [shape.matrix_words(), shape.input_width()]);
        let words = kv_pieces.chain(state_pieces).fold(main, usize::max).next_multiple_of(ALIGNMENT);

        let mut windows = Vec::new();
        let mut kv = Vec::new();
        let mut main = Filler { words, next: PageOffset::default() };
        let mut further = Filler { words, next: PageOffset::default() };
        main.take(PAGE_TOKENS * needs.hidden);
        for &(heads, window) in &needs.attention {
            let Some(window) = window_of(window) else {
                kv.push(KvPlace { heads, table: None, offset: main.take(layer_words(heads)).offset });
                continue;
            };
            let PageOffset { page: table, offset } = further.take(layer_words(heads));
            windows.resize(table + 1, 0);
            windows[table] = window.max(windows[table]);
            kv.push(KvPlace { heads, table: Some(table), offset });
        }

        let [mut state, mut log] = [Filler { words, next: PageOffset::default() }; 2];
        let place = |&shape: &DeltaShape| RecurrentPlace {
            shape,
            matrices: (0..shape.value_heads).map(|_| state.take(shape.matrix_words())).collect(),
            history: (1..shape.taps).map(|_| state.take(shape.input_width())).collect(),
            log: (0..LOGGED_ROWS).map(|_| log.take(shape.input_width())).collect(),
        };
        let recurrent = needs.recurrent.iter().map(place).collect();
        let groups = PageGroups { windows, state_pages: state.pages(), log_pages: log.pages(), bidirectional_rows: 0 };
        Self { dtype, hidden: needs.hidden, words, kv, recurrent, groups }
    }

    /// Returns the width of a row of values, which is padded to whole SIMD vectors.
    pub fn value_width(heads: HeadShape) -> usize {
        heads.head_dim.next_multiple_of(ALIGNMENT)
    }

    /// Returns the size of one head's keys and values in a page.
    pub fn head_words(heads: HeadShape, dtype: KvDtype) -> usize {
        match dtype {
            // Each word holds two integers. Each position also has a scale for its key and one for its value.
            KvDtype::I16 => PAGE_TOKENS * (heads.head_dim.div_ceil(2) + Self::value_width(heads) / 2 + 2),
            _ => PAGE_TOKENS * (heads.head_dim + Self::value_width(heads)) * dtype.bytes() / size_of::<f32>(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.words * size_of::<f32>()
    }
}

/// A bump allocator over consecutive pages. It never splits an allocation across two pages.
#[derive(Clone, Copy)]
struct Filler {
    words: usize,
    next: PageOffset,
}

impl Filler {
    fn take(&mut self, words: usize) -> PageOffset {
        let fits = self.next.offset + words <= self.words;
        let page_offset = if fits { self.next } else { PageOffset { page: self.next.page + 1, offset: 0 } };
        self.next = PageOffset { offset: (page_offset.offset + words).next_multiple_of(ALIGNMENT), ..page_offset };
        page_offset
    }

    fn pages(&self) -> usize {
        self.next.page + usize::from(self.next.offset > 0)
    }
}
