//! A drafter's attention or feed-forward block with its norm. DFlash2 adds a short convolution (a filter) before and
//! after the block.

use super::buffers::DrafterStream;
use crate::backend::{Backend, RowFilter};
use crate::checkpoint::LoadError;
use crate::model::blocks::{Block, LayerSpec, Linear, LinearSpec, Loader, Norm, NormPlacement, Output, Pass};

#[derive(Clone, Copy)]
pub struct FilterShape {
    pub taps: usize,
    pub group: usize,
    pub block: usize,
}

struct Filters<B: Backend> {
    shape: FilterShape,
    /// The weights of the filter on the block's input, and of the filter on its output.
    weights: [B::Vector; 2],
    /// This projection computes, from the block's input, offsets that are added to both filters' weights. Each filter
    /// has `offset_width` offsets.
    offsets: Linear<B>,
    offset_width: usize,
}

impl<B: Backend> Filters<B> {
    fn load(loader: &mut Loader<B>, module: String, shape: FilterShape) -> Result<Self, LoadError> {
        let mut before = loader.values(&format!("{module}.base_kernel"), &[2, shape.taps, loader.hidden])?;
        let after = before.split_off(before.len() / 2);
        let offset_width = after.len() / shape.group;
        Ok(Self {
            shape,
            weights: [loader.backend.load_vector(before)?, loader.backend.load_vector(after)?],
            offsets: LinearSpec::new(format!("{module}.kernel_projection"), 2 * offset_width)
                .load(loader, loader.hidden)?,
            offset_width,
        })
    }

    fn side(&self, side: usize) -> RowFilter<'_, B::Vector> {
        let FilterShape { taps, group, block } = self.shape;
        RowFilter { weights: &self.weights[side], taps, first_offset: side * self.offset_width, group, block }
    }
}

pub struct HalfLayer<B: Backend> {
    pub norm: Norm<B>,
    pub block: Box<dyn Block<B>>,
    filters: Option<Filters<B>>,
}

impl<B: Backend> HalfLayer<B> {
    /// Loads the attention of the layer at `index`, and its feed-forward block.
    pub fn load_both(
        loader: &mut Loader<B>,
        (index, layer): (usize, &LayerSpec),
        filter: Option<FilterShape>,
    ) -> Result<[Self; 2], LoadError> {
        let attention = layer.mixer.block.load(loader)?;
        let feed_forward = layer.feed_forward.block.load(loader)?;
        let mut load = |placement: &NormPlacement, block, name: &str| {
            let NormPlacement::Before(norm) = placement else { unreachable!("a drafter's norms come first") };
            let filters = filter.map(|shape| Filters::load(loader, format!("model.layers.{index}.{name}_conv"), shape));
            Ok::<_, LoadError>(Self { norm: norm.load(loader)?, block, filters: filters.transpose()? })
        };
        Ok([load(&layer.mixer.norm, attention, "attention")?, load(&layer.feed_forward.norm, feed_forward, "mlp")?])
    }

    pub(super) fn forward(&self, pass: &mut Pass<B>, stream: &mut DrafterStream<B::Rows>) {
        let DrafterStream { residual, normed, spare: [offsets, filtered, _], scratch, .. } = stream;
        self.norm.forward(pass.backend, residual, normed);
        let Some(filters) = &self.filters else {
            return self.block.forward(pass, normed, scratch, Output::AddTo(residual));
        };
        filters.offsets.forward(pass, normed, Output::Store(offsets));
        pass.backend.filter_rows(filters.side(0), offsets, normed, filtered);
        self.block.forward(pass, filtered, scratch, Output::Store(normed));
        pass.backend.filter_rows(filters.side(1), offsets, normed, filtered);
        pass.backend.add_rows(residual, filtered);
    }
}
