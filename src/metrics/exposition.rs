//! Gathers samples into families for one scrape, and encodes them.
//!
//! The crate's own vectors are not used: they key a series on a hash of its label values joined
//! with no separator, which outside text could make collide, and they keep a series after its
//! route or node has gone.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::histogram::Histogram;

#[derive(Default)]
pub struct Exposition {
    families: BTreeMap<&'static str, MetricFamily>,
}

/// Adds samples that carry a set of labels. Names get the prefix `masterline_`, but for the
/// standard ones that start with `process_`.
pub struct Scope<'a> {
    out: &'a mut Exposition,
    labels: Vec<LabelPair>,
}

/// A number or a flag, as Prometheus stores it.
pub trait Sample {
    fn value(self) -> f64;
}

impl Exposition {
    pub fn scope(&mut self) -> Scope<'_> {
        Scope {
            out: self,
            labels: Vec::new(),
        }
    }

    pub fn encode(self) -> String {
        let families: Vec<_> = self.families.into_values().collect();
        TextEncoder::new()
            .encode_to_string(&families)
            .expect("every family has a name and a sample")
    }
}

impl Scope<'_> {
    pub fn with(&mut self, name: &'static str, value: &str) -> Scope<'_> {
        let mut label = LabelPair::default();
        label.set_name(name.into());
        label.set_value(value.into());
        Scope {
            labels: self.labels.iter().cloned().chain([label]).collect(),
            out: self.out,
        }
    }

    pub fn gauge(&mut self, name: &'static str, help: &str, sample: impl Sample) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(sample.value());
        self.push(name, help, MetricType::GAUGE).set_gauge(gauge);
    }

    /// What is not known has no sample.
    pub fn gauge_if_known(&mut self, name: &'static str, help: &str, sample: Option<impl Sample>) {
        if let Some(sample) = sample {
            self.gauge(name, help, sample);
        }
    }

    pub fn counter(&mut self, name: &'static str, help: &str, sample: impl Sample) {
        let mut counter = proto::Counter::default();
        counter.set_value(sample.value());
        self.push(name, help, MetricType::COUNTER)
            .set_counter(counter);
    }

    /// A count and a sum, for a mean where buckets would be too many series.
    pub fn summary(&mut self, name: &'static str, help: &str, count: u64, sum: f64) {
        let mut summary = proto::Summary::default();
        summary.set_sample_count(count);
        summary.set_sample_sum(sum);
        self.push(name, help, MetricType::SUMMARY)
            .set_summary(summary);
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, values: &Histogram) {
        let buckets = values.cumulative().map(|(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(values.count());
        histogram.set_sample_sum(values.sum());
        self.push(name, help, MetricType::HISTOGRAM)
            .set_histogram(histogram);
    }

    fn push(&mut self, name: &'static str, help: &str, kind: MetricType) -> &mut Metric {
        let family = self.out.families.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            let prefix = if name.starts_with("process_") {
                ""
            } else {
                "masterline_"
            };
            family.set_name(format!("{prefix}{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        let metric = Metric::from_label(self.labels.clone());
        family.mut_metric().push_mut(metric)
    }
}

impl Sample for f64 {
    fn value(self) -> f64 {
        self
    }
}

impl Sample for bool {
    fn value(self) -> f64 {
        self.into()
    }
}

impl Sample for u32 {
    fn value(self) -> f64 {
        self.into()
    }
}

impl Sample for u64 {
    fn value(self) -> f64 {
        self as f64
    }
}

impl Sample for usize {
    fn value(self) -> f64 {
        self as f64
    }
}
