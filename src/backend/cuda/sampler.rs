//! Writes the jobs of `pick.cu` and `report.cu`, and reads their results. No row leaves the device.

use super::driver::DeviceAddress;
use super::stream::{Arguments, Buffer, Stream};
use crate::backend::staging::Staging;
use crate::backend::{BackendError, Result};
use crate::kernels::Ranked;
use crate::sampling::{PickJob, Picked, Report, ReportJob, RowDevice, RowError, RowLayout, Source};

/// The sizes of the kernels' structs, in words.
const PICK_JOB: usize = 20;
const PICKED: usize = 5;
const REPORT_JOB: usize = 9;
const REPORT: usize = 6;
const NONE: u32 = u32::MAX;

#[derive(Default)]
pub struct SamplerBuffers {
    jobs: Staging<Stream>,
    results: Buffer,
    results_on_host: Staging<Stream>,
    edited: Buffer,
    /// Each pick job's row among the edited ones.
    edited_rows: Vec<u32>,
}

/// A batch of logits, which the kernels step through by the stride and cut to the vocabulary.
pub struct DeviceRows<'a> {
    pub stream: &'a mut Stream,
    pub buffers: &'a mut SamplerBuffers,
    pub logits: DeviceAddress,
    pub rows: usize,
    pub layout: RowLayout,
}

impl DeviceRows<'_> {
    fn checked(&self, row: usize) -> Result<u32> {
        if row < self.rows { Ok(row as u32) } else { Err(RowError::NoSuchRow { row, rows: self.rows }.into()) }
    }

    /// A block for each of `count` jobs.
    fn run(&mut self, kernel: &str, count: usize, jobs: &[u32], result_words: usize) -> Result<&[u32]> {
        if count == 0 {
            return Ok(&[]);
        }
        let Self { stream, buffers, logits, layout, .. } = self;
        let results = stream.reserve(&mut buffers.results, result_words)?;
        let jobs = buffers.jobs.on_device(stream, jobs)?;
        let pointers = [*logits, buffers.edited.address(), jobs.address, results];
        // The order of a sum depends on the threads, so they depend only on the model.
        let threads = (layout.vocabulary() / 32).next_power_of_two().clamp(64, 1024);
        stream.launch(
            kernel,
            [count, 1, 1],
            threads,
            &Arguments::new(&pointers, &[layout.vocabulary(), layout.stride()]),
        );
        buffers.results_on_host.on_host(stream, &buffers.results, result_words)
    }
}

impl RowDevice for DeviceRows<'_> {
    type Error = BackendError;

    fn vocabulary(&self) -> usize {
        self.layout.vocabulary()
    }

    fn pick(&mut self, jobs: &[PickJob]) -> Result<Vec<std::result::Result<Picked, RowError>>> {
        let (mut words, mut edited) = (vec![0; jobs.len() * PICK_JOB], 0);
        self.buffers.edited_rows.clear();
        for (index, PickJob { row, params, edits, noise_key, most_lead }) in jobs.iter().enumerate() {
            let edited_row = if edits.is_empty() { NONE } else { edited };
            edited += u32::from(!edits.is_empty());
            self.buffers.edited_rows.push(edited_row);
            let mask_at = if edits.mask.is_empty() { NONE } else { words.len() as u32 };
            words.extend(&edits.mask);
            let edits_at = words.len() as u32;
            for edit in &edits.edits {
                words.push(edit.id);
                words.extend(
                    [edit.bias, edit.repetition.unwrap_or(0.0), edit.subtracted[0], edit.subtracted[1]]
                        .map(f32::to_bits),
                );
            }
            let top_k = params.top_k.filter(|&k| k < self.vocabulary()).unwrap_or(0) as u32;
            let job = [
                &bytemuck::cast::<f64, [u32; 2]>(params.top_p)[..],
                &bytemuck::cast::<[u8; 32], [u32; 8]>(*noise_key),
                &[self.checked(*row)?, edited_row, mask_at, edits_at, edits.edits.len() as u32, top_k],
                &[params.temperature, params.min_p, most_lead.unwrap_or(0.0), 0.0].map(f32::to_bits),
            ];
            words[index * PICK_JOB..][..PICK_JOB].copy_from_slice(&job.concat());
        }
        self.stream.reserve(&mut self.buffers.edited, edited as usize * self.layout.vocabulary())?;
        let read = |&[status, token, survivors, floor, lead]: &[u32; PICKED]| match status {
            0 => Ok(Picked {
                token,
                survivors: survivors as usize,
                floor: f32::from_bits(floor),
                lead: f32::from_bits(lead),
            }),
            1 => Err(RowError::NotFinite),
            _ => Err(RowError::NothingAllowed),
        };
        Ok(self.run("pick", jobs.len(), &words, jobs.len() * PICKED)?.as_chunks().0.iter().map(read).collect())
    }

    fn report(&mut self, jobs: &[ReportJob]) -> Result<Vec<Report>> {
        let (mut words, mut starts, mut result_words) = (vec![0; jobs.len() * REPORT_JOB], Vec::new(), 0);
        for (index, &ReportJob { source, token, temperature, floor, top, named_ids }) in jobs.iter().enumerate() {
            let (row, is_edited) = match source {
                Source::Row(row) => (self.checked(row)?, 0),
                Source::Edited(pick) => (self.buffers.edited_rows[pick], 1),
            };
            let top = top.min(self.vocabulary());
            let [named_at, named, report_at] = [words.len(), named_ids.len(), result_words].map(|count| count as u32);
            let job =
                [row, is_edited, token, top as u32, named_at, named, report_at, temperature.to_bits(), floor.to_bits()];
            words[index * REPORT_JOB..][..REPORT_JOB].copy_from_slice(&job);
            words.extend(named_ids);
            starts.push(result_words);
            result_words += REPORT + 2 * (named_ids.len() + top);
        }
        let results = self.run("report", jobs.len(), &words, result_words)?;
        let read = |(job, start): (&ReportJob, usize)| {
            let (&[low, high, peak, listed, logit, rank], rest) =
                results[start..].split_first_chunk().expect("a whole report");
            let (named, top) = rest.as_chunks::<2>().0.split_at(job.named_ids.len());
            Report {
                total: bytemuck::cast([low, high]),
                peak: f32::from_bits(peak),
                chosen: (f32::from_bits(logit), rank),
                named: named.iter().map(|&[logit, rank]| (f32::from_bits(logit), rank)).collect(),
                top: top[..listed as usize]
                    .iter()
                    .map(|&[id, logit]| Ranked { id, value: f32::from_bits(logit) })
                    .collect(),
            }
        };
        Ok(jobs.iter().zip(starts).map(read).collect())
    }
}
