//! Creates series with their help text, common labels and buckets.

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder};

const SECONDS: &[f64] = &[
    0.0001, 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0,
    80.0, 160.0, 640.0, 2560.0,
];
const COUNTS: &[f64] =
    &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 32768.0, 131_072.0];
const METADATA: Metadata = Metadata::new("verirow", Level::INFO, None);

type Labels<'a> = &'a [(&'static str, &'a str)];

pub struct Registry {
    recorder: PrometheusRecorder,
    model_name: String,
}

impl Registry {
    pub fn new(model_name: &str) -> Self {
        // Without buckets, the exporter renders summaries.
        let builder = PrometheusBuilder::new().set_buckets(COUNTS);
        let builder =
            builder.and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS));
        Self {
            recorder: builder.expect("the buckets aren't empty").build_recorder(),
            model_name: model_name.to_owned(),
        }
    }

    /// Returns an empty registry with the same common labels.
    pub fn sibling(&self) -> Self {
        Self::new(&self.model_name)
    }

    pub fn handle(&self) -> PrometheusHandle {
        self.recorder.handle()
    }

    fn key(&self, name: &'static str, labels: Labels) -> Key {
        let common = [("engine", "0"), ("model_name", self.model_name.as_str())];
        let labels = common.iter().chain(labels).map(|&(name, value)| Label::new(name, value.to_owned()));
        Key::from_parts(name, labels.collect::<Vec<_>>())
    }

    pub fn counter(&self, name: &'static str, labels: Labels, help: &'static str) -> Counter {
        self.recorder.describe_counter(name.into(), None, help.into());
        self.recorder.register_counter(&self.key(name, labels), &METADATA)
    }

    pub fn gauge(&self, name: &'static str, labels: Labels, help: &'static str) -> Gauge {
        self.recorder.describe_gauge(name.into(), None, help.into());
        self.recorder.register_gauge(&self.key(name, labels), &METADATA)
    }

    pub fn histogram(&self, name: &'static str, labels: Labels, help: &'static str) -> Histogram {
        self.recorder.describe_histogram(name.into(), None, help.into());
        self.recorder.register_histogram(&self.key(name, labels), &METADATA)
    }
}
