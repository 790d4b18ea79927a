//! Weights repacked for the matmul.
//!
//! A panel holds the weights of two vectors' worth of outputs, and each vector's share is called a side. A line is the
//! weights that one load or pair of loads reads, and a piece is a fixed number of consecutive lines. A tile of rows
//! reads a panel from start to end, one piece at a time.
//!
//! Weights keep their stored width and are widened in registers, except with `--precision fast`.

use std::io;

use super::super::memory::Arena;
use super::super::pool::Pool;
use super::super::simd::Isa;
use super::fast_panel::{self, FillPanel, Integers};
use super::float_panel::{self, DEPTH_STEP};
use super::quant_panel::QuantPanel;
use super::stripes::{PanelSize, Stripes};
use super::weight_only_panel::WeightOnlyPanel;
use crate::tensor::{Arithmetic, Code, Dtype, Encoding, Gating, Quant, Quantization, StoredTensor};

/// How a panel holds its weights, which decides the tile that multiplies by them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Float(Dtype),
    Blocks(Quant),
    Fast(Integers),
    /// The panel is that of [`Quant::Mxfp4`], and its weights are widened to floats.
    WidenedMxfp4,
    WeightOnly(WeightOnlyPanel),
}

impl Form {
    fn new(encoding: Encoding, arithmetic: Arithmetic, is_weight_only: bool, inputs: usize) -> Self {
        match (encoding, arithmetic) {
            (Encoding::WeightOnly(_), Arithmetic::Fast) if !is_weight_only => Self::Fast(Integers::Halves),
            (Encoding::WeightOnly(format), _) => {
                WeightOnlyPanel::new(format, inputs).map_or(Self::Float(Dtype::F32), Self::WeightOnly)
            }
            (Encoding::Blocks(Quant::Mxfp4), Arithmetic::Exact) if is_weight_only => Self::WidenedMxfp4,
            (Encoding::Float(_), Arithmetic::Fast) => Self::Fast(Integers::Halves),
            (Encoding::Blocks(Quant::Q8_0), Arithmetic::Fast) => Self::Fast(Integers::Bytes),
            (Encoding::Float(dtype), _) => Self::Float(dtype),
            (Encoding::Blocks(quant), _) => Self::Blocks(quant),
        }
    }

    fn panel_size(self, inputs: usize, lanes: usize) -> PanelSize {
        let (inputs_in_piece, piece_bytes) = match self {
            Self::Float(dtype) => (DEPTH_STEP, DEPTH_STEP * 2 * lanes * dtype.bytes()),
            Self::Blocks(quant) => (quant.shape().block, QuantPanel::new(quant, lanes).block_bytes()),
            Self::WidenedMxfp4 => return Self::Blocks(Quant::Mxfp4).panel_size(inputs, lanes),
            Self::WeightOnly(panel) => return panel.size(inputs, lanes),
            Self::Fast(integers) => return integers.panel_size(inputs, lanes),
        };
        PanelSize { pieces: inputs.div_ceil(inputs_in_piece), piece_bytes }
    }
}

/// A run of neighbouring outputs whose weights have the same form.
pub(super) struct Section {
    pub stripes: Stripes,
    pub form: Form,
    pub outputs: std::ops::Range<usize>,
    /// If this is set, it has the input that each line of a panel belongs to.
    pub input_order: Option<Vec<u32>>,
    /// For FP4, this has what the scales of each column of each panel are divided by.
    pub divisors: Vec<f32>,
}

pub struct PackedMatrix {
    pub(super) sections: Vec<Section>,
    pub(super) isa: Isa,
    /// In a gated matrix, each panel's first side holds the gate and its second side the up projection of the same
    /// outputs.
    pub(super) gating: Option<Gating>,
    inputs: usize,
}

/// Repacks weights, and quantizes them on the way if asked.
pub struct Packer<'a> {
    pub isa: Isa,
    pub pool: &'a mut Pool,
    pub arena: &'a mut Arena,
    pub quantization: Option<Quantization>,
    pub arithmetic: Arithmetic,
}

impl Packer<'_> {
    /// Packs a matrix whose outputs are the rows of `parts`, one after another.
    pub fn stacked(mut self, parts: &[StoredTensor]) -> io::Result<PackedMatrix> {
        let lanes = self.isa.lanes();
        let mut sections = Vec::new();
        let mut first = 0;
        for parts in parts.chunk_by(StoredTensor::is_stored_like) {
            let outputs = first..first + parts.iter().map(|part| part.rows).sum::<usize>();
            first = outputs.end;
            sections.push(self.section(parts, outputs.len().div_ceil(2 * lanes), outputs, |panel, column| {
                let mut row = 2 * panel * lanes + column;
                parts.iter().find_map(|part| match row.checked_sub(part.rows) {
                    None => Some((*part, row)),
                    Some(further) => {
                        row = further;
                        None
                    }
                })
            })?);
        }
        Ok(PackedMatrix { sections, isa: self.isa, gating: None, inputs: parts[0].columns })
    }

    /// Packs the two input projections of a gated MLP together, so that one pass yields their activation.
    pub fn gated(mut self, gate_and_up: [StoredTensor; 2], mut gating: Gating) -> io::Result<PackedMatrix> {
        let lanes = self.isa.lanes();
        let outputs = gate_and_up[0].rows;
        gating.biases.iter_mut().flatten().for_each(|bias| bias.resize(outputs.next_multiple_of(lanes), 0.0));
        let section = self.section(&gate_and_up, outputs.div_ceil(lanes), 0..outputs, |panel, column| {
            let row = panel * lanes + column % lanes;
            (row < outputs).then_some((gate_and_up[column / lanes], row))
        })?;
        Ok(PackedMatrix {
            sections: vec![section],
            isa: self.isa,
            gating: Some(gating),
            inputs: gate_and_up[0].columns,
        })
    }

    /// Packs one section. `source` gives the stored row for a panel and a column, or `None` to leave that column zero.
    fn section<'t>(
        &mut self,
        parts: &[StoredTensor],
        panels: usize,
        outputs: std::ops::Range<usize>,
        source: impl Fn(usize, usize) -> Option<(StoredTensor<'t>, usize)> + Sync,
    ) -> io::Result<Section> {
        let lanes = self.isa.lanes();
        let inputs = parts[0].columns;
        let quantization = self.quantization;
        assert!(parts.iter().all(|part| part.columns == inputs));
        let encoding = match quantization {
            Some(quantization) => Encoding::Blocks(quantization.quant(inputs, parts[0].is_sensitive)),
            None if parts.iter().all(|part| part.is_stored_like(&parts[0])) => parts[0].encoding,
            None => Encoding::Float(Dtype::F32),
        };
        let isa = self.isa;
        let form = Form::new(encoding, self.arithmetic, parts[0].is_weight_only, inputs);
        let stripes = Stripes::new((self.pool, self.arena), form.panel_size(inputs, lanes), panels, |panel, bytes| {
            let rows: Vec<_> = (0..2 * lanes).map(|column| source(panel, column)).collect();
            match form {
                Form::Float(dtype) => float_panel::fill(dtype, &rows, bytes),
                Form::Blocks(quant) => QuantPanel::new(quant, lanes).fill(&rows, quantization, bytes),
                Form::WidenedMxfp4 => QuantPanel::new(Quant::Mxfp4, lanes).fill(&rows, None, bytes),
                Form::WeightOnly(panel) => panel.fill(&rows, bytes),
                Form::Fast(integers) => isa.run(FillPanel { integers, rows: &rows, quantization, panel: bytes }),
            }
        })?;
        let mut section = Section { stripes, form, outputs, input_order: None, divisors: Vec::new() };
        if let Form::WeightOnly(WeightOnlyPanel { format, .. }) = form {
            section.input_order = parts[0].input_order.map(<[u32]>::to_vec);
            let columns = if format.code == Code::Fp4 { panels * 2 * lanes } else { 0 };
            let divisor = |(tensor, row): (StoredTensor, usize)| format.split(inputs, tensor.row_bytes(row)).divisor();
            let of_column = |column: usize| source(column / (2 * lanes), column % (2 * lanes)).map_or(1.0, divisor);
            section.divisors = (0..columns).map(of_column).collect();
        }
        Ok(section)
    }
}

impl PackedMatrix {
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// Drops the trailing inputs, which only pad the last block and have weights of zero.
    pub fn with_inputs(self, inputs: usize) -> Self {
        let fits = |section: &Section| section.form.panel_size(inputs, self.isa.lanes()) == section.stripes.size;
        assert!(self.sections.iter().all(fits));
        Self { inputs, ..self }
    }

    pub fn is_gated(&self) -> bool {
        self.gating.is_some()
    }

    pub fn outputs(&self) -> usize {
        self.sections.last().map_or(0, |section| section.outputs.end)
    }

    pub(super) fn is_packed_like(&self, other: &Self) -> bool {
        let is_alike = |(one, other): (&Section, &Section)| {
            one.form == other.form && one.stripes.panels == other.stripes.panels && one.input_order == other.input_order
        };
        self.inputs == other.inputs
            && self.sections.len() == other.sections.len()
            && self.sections.iter().zip(&other.sections).all(is_alike)
    }

    /// Reads one output's weights. This is the embedding lookup, so a tied head and embedding can share their memory.
    pub fn read_row(&self, output: usize, out: &mut [f32]) {
        assert!(self.gating.is_none() && out.len() == self.inputs);
        let section = self.sections.iter().find(|section| section.outputs.contains(&output)).expect("a known output");
        let lanes = self.isa.lanes();
        let row = output - section.outputs.start;
        let panel = &section.stripes.panel(row / (2 * lanes));
        let column = row % (2 * lanes);
        match section.form {
            Form::Float(dtype) => float_panel::read_column(dtype, lanes, panel, column, out),
            Form::Blocks(quant) => QuantPanel::new(quant, lanes).read_column(panel, column, out),
            Form::WidenedMxfp4 => QuantPanel::new(Quant::Mxfp4, lanes).read_column(panel, column, out),
            Form::WeightOnly(_) => unreachable!("an embedding is never read as weight-only"),
            Form::Fast(integers) => fast_panel::read_column(integers, self.isa, panel, column, out),
        }
    }
}
