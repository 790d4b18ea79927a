//! A vision tower's weights on a back end, and the encoding of a tile in passes that fit between other work.
//!
//! Every patch attends to all others, so a tile can't go through all layers a chunk at a time, as a prompt does. Each
//! layer instead takes two rounds over the chunks. The first stores their keys and values, and the second does the rest.

use super::patches::{PatchEmbedding, Place};
use super::spec::TowerSpec;
use super::steps::Steps;
use crate::backend::{self, Backend, RopeTable};
use crate::checkpoint::{LoadError, Weights};
use crate::images::Tile;
use crate::model::blocks::{Activations, Layer, Loader, Pass, Stage};
use crate::model::spec::ModelSpec;
use crate::tensor::{Batch, CacheNeeds, KvDtype, PAGE_TOKENS, PageFormat, PageId};

pub struct Tower<B: Backend> {
    /// The hash of the weights as they were stored.
    pub digest: u128,
    merge: usize,
    chunk_patches: usize,
    /// The format of one layer's keys and values. All layers use the same pages in turn.
    format: PageFormat,
    patches: PatchEmbedding<B>,
    ropes: Vec<RopeTable<B::Vector>>,
    before_layers: Steps<B>,
    layers: Vec<Layer<B>>,
    connector: Steps<B>,
}

#[derive(Default)]
struct Chunk<Rows> {
    residual: Rows,
    queries: Rows,
}

/// A tile whose encoding has begun.
pub struct TileEncoding<B: Backend> {
    chunks: Vec<Chunk<B::Rows>>,
    pages: B::Pages,
    page_table: Vec<PageId>,
    passes: usize,
    passes_done: usize,
    features: Vec<f32>,
}

impl<B: Backend> TileEncoding<B> {
    /// Returns the tile's rows of features, one after another, once all its passes are done.
    pub fn into_features(self) -> Vec<f32> {
        assert_eq!(self.passes_done, self.passes);
        self.features
    }
}

impl<B: Backend> Tower<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        spec: &TowerSpec,
        text: &ModelSpec,
        kv_dtype: KvDtype,
    ) -> Result<Self, LoadError> {
        let loader = &mut Loader::new(backend, weights, spec.width, None, text.quantized.as_ref());
        let square = spec.merge * spec.merge;
        let patches = spec.patches.load(loader)?;
        let before_layers = Steps::load(&spec.before_layers, loader, square)?;
        let mut layers = Vec::new();
        for layer in &spec.layers {
            loader.digest.end_section();
            loader.kv_layers = 0;
            layers.push(layer.load(loader)?);
        }
        let connector = Steps::load(&spec.connector, loader, square)?;
        assert_eq!(connector.width, text.hidden);
        let mut ropes = Vec::new();
        if let Some((frequencies, layout)) = spec.rope.clone() {
            let frequencies = loader.backend.load_vector(frequencies)?;
            ropes.push(RopeTable { frequencies, long_frequencies: None, magnitude: 1.0, layout });
        }
        let is_unread = |name: &&str| spec.unread_prefixes.iter().any(|prefix| name.starts_with(prefix));
        weights.names().into_iter().filter(is_unread).for_each(|name| weights.skip(name));
        weights.check_all_read()?;
        let needs = CacheNeeds { attention: vec![(spec.heads, None)], ..CacheNeeds::default() };
        Ok(Self {
            digest: std::mem::take(&mut loader.digest).finish(),
            merge: spec.merge,
            chunk_patches: spec.chunk_patches(),
            format: PageFormat::new(&needs, kv_dtype, usize::MAX),
            patches,
            ropes,
            before_layers,
            layers,
            connector,
        })
    }

    fn patch_count(&self, tile: &Tile) -> usize {
        tile.grid.area() * self.merge * self.merge
    }

    pub fn begin(&self, backend: &mut B, tile: &Tile) -> backend::Result<TileEncoding<B>> {
        let patches = self.patch_count(tile);
        let chunks = patches.div_ceil(self.chunk_patches);
        let pages = patches.div_ceil(PAGE_TOKENS);
        Ok(TileEncoding {
            chunks: (0..chunks).map(|_| Chunk::default()).collect(),
            pages: backend.new_pages(&self.format, pages)?,
            page_table: (0..pages as PageId).collect(),
            passes: 2 * self.layers.len() * chunks,
            passes_done: 0,
            features: Vec::with_capacity(tile.grid.area() * self.connector.width),
        })
    }

    /// Goes on until `rows` of the tile's cost are spent. The features don't depend on where this pauses.
    pub fn encode(
        &self,
        backend: &mut B,
        activations: &mut Activations<B::Rows>,
        tile: &Tile,
        encoding: &mut TileEncoding<B>,
        rows: usize,
    ) -> backend::Result<()> {
        while encoding.passes_done < encoding.passes * rows / tile.cost.rows {
            self.run_pass(backend, activations, tile, encoding)?;
            encoding.passes_done += 1;
        }
        Ok(())
    }

    /// Patches are numbered square by square, and row by row within a square.
    fn place_of(&self, tile: &Tile, patch: usize) -> Place {
        let merge = self.merge;
        let square = patch / (merge * merge);
        Place {
            y: square / tile.grid.width * merge + patch / merge % merge,
            x: square % tile.grid.width * merge + patch % merge,
        }
    }

    fn run_pass(
        &self,
        backend: &mut B,
        Activations { stream, layer_inputs }: &mut Activations<B::Rows>,
        tile: &Tile,
        TileEncoding { chunks, pages, page_table, passes_done, features, .. }: &mut TileEncoding<B>,
    ) -> backend::Result<()> {
        let round = *passes_done / chunks.len();
        let index = *passes_done % chunks.len();
        let chunk = &mut chunks[index];
        let stage = if round.is_multiple_of(2) { Stage::Keys } else { Stage::Queries };
        let all_patches = 0..self.patch_count(tile);
        let patches = index * self.chunk_patches..all_patches.end.min((index + 1) * self.chunk_patches);
        let places = Vec::from_iter(patches.clone().map(|patch| self.place_of(tile, patch)));

        let mut batch = Batch::default();
        batch.push(patches.clone().map(|_| 0), patches.start, page_table, 0);
        batch.set_bidirectional(all_patches);
        for (coordinates, place) in batch.coordinates_mut().iter_mut().zip(&places) {
            *coordinates = [0, place.y, place.x];
        }
        backend.begin_pass(&batch, if stage == Stage::Keys { &self.ropes } else { &[] });
        if round == 0 {
            self.patches.forward(backend, &tile.pixels, &places, &mut stream.normed, &mut chunk.residual);
            self.before_layers.forward(backend, &mut chunk.residual, &mut stream.normed)?;
        }
        let mut pass = Pass { backend, batch: &batch, adapted: &[], pages, layer_inputs, stage };
        std::mem::swap(&mut chunk.residual, &mut stream.residual);
        self.layers[round / 2].forward_stage(&mut pass, stream, &mut chunk.queries);
        std::mem::swap(&mut chunk.residual, &mut stream.residual);
        if round + 1 == 2 * self.layers.len() {
            self.connector.forward(backend, &mut chunk.residual, &mut stream.normed)?;
            features.extend(backend.stage_rows(&chunk.residual)?);
            *chunk = Chunk::default();
        }
        Ok(())
    }
}
