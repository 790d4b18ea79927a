//! Encodes the jobs for `pick.cu` and `report.cu`, and reads their results. The logits stay on the device.

use std::time::{Duration, Instant};

use super::driver::DeviceAddress;
use super::launch::{Arguments, Launch, NONE};
use super::stream::{Buffer, Stream};
use crate::backend::cpu::Ranked;
use crate::backend::staging::Staging;
use crate::backend::{BackendError, Result};
use crate::sampling::{
    BatchedRows, DevicePick, DeviceReportJob, Distribution, Pick, PickJob, PromptRow, RankedLogit, Report, RowError,
    RowLayout,
};

/// The sizes of the kernels' structs, in words.
const PICK_JOB: usize = 20;
const PICKED: usize = 5;
const REPORT_JOB: usize = 10;
const REPORT: usize = 8;

#[derive(Default)]
pub struct SamplerBuffers {
    jobs: Staging<Stream>,
    results: Buffer,
    results_on_host: Staging<Stream>,
    edited: Buffer,
    /// For each pick job, this list has its row's index in `edited`, or `NONE` if the job has no edits.
    edited_rows: Vec<u32>,
}

/// A batch of logits on the device. Rows are one stride apart, and the kernels read only the vocabulary's columns.
pub struct DeviceRows<'a> {
    pub stream: &'a mut Stream,
    pub buffers: &'a mut SamplerBuffers,
    pub logits: DeviceAddress,
    pub rows: usize,
    pub layout: RowLayout,
    /// The time spent waiting for the forward pass. Jobs are encoded and sent while that pass is still running.
    pub waited: Duration,
}

impl DeviceRows<'_> {
    fn checked(&self, row: usize) -> Result<u32> {
        if row < self.rows { Ok(row as u32) } else { Err(RowError::NoSuchRow { row, rows: self.rows }.into()) }
    }

    pub fn score(&mut self, rows: &mut [PromptRow]) -> Result<()> {
        let jobs: Vec<_> =
            rows.iter().map(|row| DeviceReportJob { job: row.job(), row: row.row, picked: None }).collect();
        let reports = self.report(&jobs)?;
        for (row, report) in rows.iter_mut().zip(reports) {
            row.record(if report.peak.is_finite() { Ok(report) } else { Err(RowError::NotFinite) });
        }
        Ok(())
    }

    /// Launches `kernel` with a block for each of `count` jobs, and returns their results.
    fn run(&mut self, kernel: &'static str, count: usize, jobs: &[u32], result_words: usize) -> Result<&[u32]> {
        if count == 0 {
            return Ok(&[]);
        }
        let Self { stream, buffers, logits, layout, waited, .. } = self;
        let pass = stream.gpu.mark()?;
        let results = stream.reserve(&mut buffers.results, result_words)?;
        let jobs = buffers.jobs.on_device(stream, jobs)?;
        let pointers = [*logits, buffers.edited.address(), jobs.address, results];
        // The summation order depends on the thread count, so that count must depend only on the model.
        let threads = (layout.vocabulary() / 32).next_power_of_two().clamp(64, 1024);
        let launch = Launch::new(kernel, [count, 1, 1], threads).moving(4 * count * layout.vocabulary());
        stream.launch(launch, Arguments::new(&pointers, &[layout.vocabulary(), layout.stride()]));
        stream.flush()?;
        let start = Instant::now();
        pass.wait()?;
        *waited += start.elapsed();
        buffers.results_on_host.on_host(stream, &buffers.results, result_words)
    }
}

impl BatchedRows for DeviceRows<'_> {
    type Error = BackendError;

    fn vocabulary(&self) -> usize {
        self.layout.vocabulary()
    }

    fn pick(&mut self, jobs: &[PickJob]) -> Result<Vec<std::result::Result<DevicePick, RowError>>> {
        let mut words = vec![0; jobs.len() * PICK_JOB];
        let mut edited = 0;
        self.buffers.edited_rows.clear();
        for (index, PickJob { row, params, edits, noise_key, max_lead }) in jobs.iter().enumerate() {
            let edited_row = if edits.is_empty() { NONE } else { edited };
            edited += u32::from(!edits.is_empty());
            self.buffers.edited_rows.push(edited_row);
            let mask_at = if edits.mask.is_empty() { NONE } else { words.len() as u32 };
            words.extend(&edits.mask);
            let edits_at = words.len() as u32;
            for edit in &edits.edits {
                words.push(edit.id);
                let repetition = edit.repetition.unwrap_or(0.0);
                words.extend([edit.bias, repetition, edit.subtracted[0], edit.subtracted[1]].map(f32::to_bits));
            }
            let top_k = params.top_k.filter(|&k| k < self.vocabulary()).unwrap_or(0) as u32;
            let job = [
                &bytemuck::cast::<f64, [u32; 2]>(params.top_p)[..],
                &bytemuck::cast::<[u8; 32], [u32; 8]>(noise_key.bytes()),
                &[self.checked(*row)?, edited_row, mask_at, edits_at, edits.edits.len() as u32, top_k],
                &[params.temperature, params.min_p, max_lead.unwrap_or(0.0), 0.0].map(f32::to_bits),
            ];
            words[index * PICK_JOB..][..PICK_JOB].copy_from_slice(&job.concat());
        }
        self.stream.reserve(&mut self.buffers.edited, edited as usize * self.layout.vocabulary())?;
        let read = |&[status, token, survivors, floor, lead]: &[u32; PICKED]| match status {
            0 => Ok(DevicePick {
                pick: Pick { token, lead: f32::from_bits(lead) },
                survivors: survivors as usize,
                floor: f32::from_bits(floor),
            }),
            1 => Err(RowError::NotFinite),
            _ => Err(RowError::NothingAllowed),
        };
        let results = self.run("pick", jobs.len(), &words, jobs.len() * PICKED)?;
        Ok(results.as_chunks().0.iter().map(read).collect())
    }

    fn report(&mut self, jobs: &[DeviceReportJob]) -> Result<Vec<Report>> {
        let mut words = vec![0; jobs.len() * REPORT_JOB];
        let mut planned = Vec::new();
        let mut result_words = 0;
        for (index, DeviceReportJob { job, row, picked }) in jobs.iter().enumerate() {
            let picked = picked.filter(|_| job.distribution != Distribution::Raw);
            let edited_row = picked.map(|(pick, _)| self.buffers.edited_rows[pick]).filter(|&row| row != NONE);
            let (floor, possible) = match (job.distribution, picked) {
                (Distribution::Drawn { .. }, Some((_, picked))) => (picked.floor, picked.survivors),
                _ => (f32::MIN, self.vocabulary()),
            };
            let row = match edited_row {
                Some(edited_row) => edited_row,
                None => self.checked(*row)?,
            };
            let top = job.top.min(possible);
            let counts = [top, words.len(), job.named_ids.len(), result_words, job.with_entropy.into()]
                .map(|count| count as u32);
            let floats = [job.distribution.temperature(), floor].map(f32::to_bits);
            let fields = [&[row, edited_row.is_some().into(), job.token][..], &counts, &floats].concat();
            words[index * REPORT_JOB..][..REPORT_JOB].copy_from_slice(&fields);
            words.extend(job.named_ids);
            planned.push((result_words, job.named_ids.len(), floor));
            result_words += REPORT + 2 * (job.named_ids.len() + top);
        }
        let results = self.run("report", jobs.len(), &words, result_words)?;
        Ok(planned.into_iter().map(|(start, named, floor)| read_report(&results[start..], named, floor)).collect())
    }
}

/// Reads the report at the start of `words`, which has `named` tokens that were requested by id. A logit below `floor`
/// becomes negative infinity.
fn read_report(words: &[u32], named: usize, floor: f32) -> Report {
    let (&sums, rest) = words.split_first_chunk::<4>().expect("a whole report");
    let [total, weighted_exponents]: [f64; 2] = bytemuck::cast(sums);
    let (&[peak, listed, logit, rank], rest) = rest.split_first_chunk().expect("a whole report");
    let (named, top) = rest.as_chunks::<2>().0.split_at(named);
    let ranked_logit = |&[logit, rank]: &[u32; 2]| {
        let logit = f32::from_bits(logit);
        RankedLogit { logit: if logit >= floor { logit } else { f32::NEG_INFINITY }, rank }
    };
    let mut top: Vec<_> =
        top[..listed as usize].iter().map(|&[id, logit]| Ranked { id, value: f32::from_bits(logit) }).collect();
    top.sort_unstable_by_key(Ranked::order);
    Report {
        peak: f32::from_bits(peak),
        total,
        weighted_exponents,
        chosen: ranked_logit(&[logit, rank]),
        named: named.iter().map(ranked_logit).collect(),
        top: top.into_iter().map(|Ranked { id, value }| (id, value)).collect(),
    }
}
