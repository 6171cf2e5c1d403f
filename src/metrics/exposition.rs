//! Gathers samples into families, and encodes those that have changed since the last scrape.
//!
//! The crate's own vectors are not used: they key a series on a hash of its label values joined
//! with no separator, which outside text could make collide, and they keep a series after its
//! route or node has gone.

use std::collections::BTreeMap;

use super::histogram::Histogram;
use super::series::{Label, Series, Value};

#[derive(Default)]
pub struct Exposition {
    families: BTreeMap<&'static str, Family>,
}

#[derive(Default)]
struct Family {
    series: Vec<Series>,
    /// How many of the series belong to this scrape. The rest are left from the last.
    current: usize,
}

/// Adds samples that carry a set of labels.
pub struct Scope<'a> {
    out: &'a mut Exposition,
    labels: Vec<Label<'a>>,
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

    /// The samples that were added since the last call.
    pub fn encode(&mut self) -> String {
        let mut parts = Vec::new();
        for family in self.families.values_mut() {
            family.series.truncate(std::mem::take(&mut family.current));
            parts.extend(family.series.first().map(Series::heading));
            parts.extend(family.series.iter().map(Series::samples));
        }
        parts.concat()
    }
}

impl Scope<'_> {
    pub fn with<'a>(&'a mut self, name: &'static str, value: &'a str) -> Scope<'a> {
        Scope {
            labels: self.labels.iter().copied().chain([(name, value)]).collect(),
            out: self.out,
        }
    }

    pub fn gauge(&mut self, name: &'static str, help: &str, sample: impl Sample) {
        self.push(name, help, Value::Gauge(sample.value()));
    }

    /// What is not known has no sample.
    pub fn gauge_if_known(&mut self, name: &'static str, help: &str, sample: Option<impl Sample>) {
        if let Some(sample) = sample {
            self.gauge(name, help, sample);
        }
    }

    pub fn counter(&mut self, name: &'static str, help: &str, sample: impl Sample) {
        self.push(name, help, Value::Counter(sample.value()));
    }

    /// A count and a sum, for a mean where buckets would be too many series.
    pub fn summary(&mut self, name: &'static str, help: &str, count: u64, sum: f64) {
        self.push(name, help, Value::Summary { count, sum });
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, values: &Histogram) {
        self.push(name, help, Value::Histogram(values.clone()));
    }

    fn push(&mut self, name: &'static str, help: &str, value: Value) {
        let family = self.out.families.entry(name).or_default();
        match family.series.get_mut(family.current) {
            Some(last) if last.shows(&self.labels, &value) => {}
            Some(last) => *last = Series::new(name, help, &self.labels, value),
            None => (family.series).push(Series::new(name, help, &self.labels, value)),
        }
        family.current += 1;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn scrape(out: &mut Exposition, samples: &[(&str, u32)]) -> String {
        for (node, lag) in samples {
            out.scope().with("node", node).gauge("lag", "Lag.", *lag);
        }
        out.encode()
    }

    #[test]
    fn a_scrape_shows_nothing_of_the_one_before() {
        let mut reused = Exposition::default();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let nodes =
                ["a", "b", "\"\n"].map(|node| random.bool().then(|| (node, random.u32(..2))));
            let samples: Vec<_> = nodes.into_iter().flatten().collect();
            let fresh = scrape(&mut Exposition::default(), &samples);
            assert_eq!(scrape(&mut reused, &samples), fresh);
        }
        assert_eq!(
            scrape(&mut reused, &[("a", 1), ("\"\n", 2)]),
            "# HELP masterline_lag Lag.\n# TYPE masterline_lag gauge\n\
             masterline_lag{node=\"a\"} 1\nmasterline_lag{node=\"\\\"\\n\"} 2\n"
        );
    }
}
