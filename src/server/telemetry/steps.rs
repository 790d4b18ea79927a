//! Metrics of what goes into each step, and where its time goes.

use metrics::{Counter, Histogram};

use super::registry::Registry;
use crate::engine::{StepOutput, StepTimes};

pub struct StepMetrics {
    rows: Histogram,
    sequences: Histogram,
    verify_rows: Histogram,
    verify_sequences: Histogram,
    logprob_rows: Counter,
    projected_prompt_rows: Counter,
    encoded_tiles: Counter,
    phases: [Histogram; 5],
    /// The first counter is for bytes copied to the device, and the second for bytes copied to the host.
    device_bytes: [Counter; 2],
    graph_replays: Counter,
    device_idle: Histogram,
    pub scheduling: Histogram,
    pub planned_ahead: Counter,
}

impl StepMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let histogram = |name, help| registry.histogram(name, &[], help);
        let phase =
            |phase| registry.histogram("verirow_step_phase_seconds", &[("phase", phase)], "Time in a step's phase.");
        Self {
            rows: histogram("vllm:iteration_tokens_total", "Rows in a step."),
            sequences: histogram("verirow_step_sequences", "Sequences in a step."),
            verify_rows: histogram("verirow_verify_batch_rows", "Rows that verify drafts, in a step that has any."),
            verify_sequences: histogram(
                "verirow_verify_batch_sequences",
                "Sequences with drafts, in a step that has any.",
            ),
            logprob_rows: registry.counter("verirow_logprob_rows_total", &[], "Rows whose logprobs were reported."),
            projected_prompt_rows: registry.counter(
                "verirow_prompt_head_rows_total",
                &[],
                "Prompt rows that went through the head to be scored.",
            ),
            encoded_tiles: registry.counter(
                "verirow_image_tiles_encoded_total",
                &[],
                "Tiles that the vision tower encoded.",
            ),
            phases: ["encode", "draft", "forward", "sample", "logprobs"].map(phase),
            device_bytes: ["to_device", "to_host"].map(|direction| {
                registry.counter(
                    "verirow_device_bytes_total",
                    &[("direction", direction)],
                    "Bytes that steps copied between the host and a GPU.",
                )
            }),
            graph_replays: registry.counter(
                "verirow_device_graph_replays_total",
                &[],
                "Graphs of launches that a GPU replayed.",
            ),
            device_idle: histogram("verirow_device_idle_seconds", "Time that a GPU waited for the host, in a step."),
            scheduling: histogram("verirow_schedule_seconds", "Time to take in a step's results and plan the next."),
            planned_ahead: registry.counter(
                "verirow_steps_planned_ahead_total",
                &[],
                "Steps planned while the one before them ran.",
            ),
        }
    }

    pub fn record(&self, step: &StepOutput, times: &StepTimes) {
        self.rows.record(step.rows() as f64);
        self.sequences.record(step.sequences.len() as f64);
        let drafts = || step.progress().filter_map(|progress| progress.draft);
        if drafts().next().is_some() {
            self.verify_rows.record(drafts().map(|draft| draft.tokens + 1).sum::<usize>() as f64);
            self.verify_sequences.record(drafts().count() as f64);
        }
        self.logprob_rows.increment(step.logprob_rows() as u64);
        self.projected_prompt_rows.increment(step.projected_prompt_rows as u64);
        self.encoded_tiles.increment(step.encoded_tiles as u64);
        self.device_bytes[0].increment(step.traffic.bytes_to_device as u64);
        self.device_bytes[1].increment(step.traffic.bytes_to_host as u64);
        self.graph_replays.increment(step.traffic.graph_replays as u64);
        self.device_idle.record(step.traffic.idle);
        for (phase, time) in
            self.phases.iter().zip([times.encode, times.draft, times.forward, times.sample, times.logprobs])
        {
            phase.record(time);
        }
    }
}
