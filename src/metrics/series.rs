//! One series with its value, in Prometheus's text format.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::histogram::Histogram;

/// A name and a value.
pub type Label<'a> = (&'static str, &'a str);

#[derive(PartialEq)]
pub enum Value {
    Gauge(f64),
    Counter(f64),
    Summary { count: u64, sum: f64 },
    Histogram(Histogram),
}

pub struct Series {
    labels: Vec<(&'static str, String)>,
    value: Value,
    /// A family with this series alone.
    text: String,
    /// Where the family's comments end.
    samples_at: usize,
}

impl Series {
    /// The name gets the prefix `masterline_`, but for the standard ones that start with `process_`.
    pub fn new(name: &str, help: &str, labels: &[Label], value: Value) -> Self {
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        let mut family = MetricFamily::default();
        family.set_name(match name.starts_with("process_") {
            true => name.into(),
            false => format!("masterline_{name}"),
        });
        family.set_help(help.into());
        family.set_field_type(value.put_in(&mut metric));
        family.set_metric(vec![metric]);
        let text = TextEncoder::new()
            .encode_to_string(&[family])
            .expect("the family has a name and a sample");
        let comments = text
            .split_inclusive('\n')
            .take_while(|line| line.starts_with('#'));
        Self {
            labels: labels
                .iter()
                .map(|&(name, value)| (name, value.into()))
                .collect(),
            value,
            samples_at: comments.map(str::len).sum(),
            text,
        }
    }

    pub fn shows(&self, labels: &[Label], value: &Value) -> bool {
        let own = self
            .labels
            .iter()
            .map(|(name, value)| (*name, value.as_str()));
        self.value == *value && own.eq(labels.iter().copied())
    }

    /// The HELP and TYPE lines of its family.
    pub fn heading(&self) -> &str {
        &self.text[..self.samples_at]
    }

    pub fn samples(&self) -> &str {
        &self.text[self.samples_at..]
    }
}

impl Value {
    fn put_in(&self, metric: &mut Metric) -> MetricType {
        match *self {
            Self::Gauge(value) => {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
                MetricType::GAUGE
            }
            Self::Counter(value) => {
                let mut counter = proto::Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
                MetricType::COUNTER
            }
            Self::Summary { count, sum } => {
                let mut summary = proto::Summary::default();
                summary.set_sample_count(count);
                summary.set_sample_sum(sum);
                metric.set_summary(summary);
                MetricType::SUMMARY
            }
            Self::Histogram(ref values) => {
                let mut histogram = proto::Histogram::default();
                histogram.set_bucket(values.cumulative().map(bucket).collect());
                histogram.set_sample_count(values.count());
                histogram.set_sample_sum(values.sum());
                metric.set_histogram(histogram);
                MetricType::HISTOGRAM
            }
        }
    }
}

fn pair(&(name, value): &Label) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}

fn bucket((bound, count): (f64, u64)) -> proto::Bucket {
    let mut bucket = proto::Bucket::default();
    bucket.set_upper_bound(bound);
    bucket.set_cumulative_count(count);
    bucket
}
