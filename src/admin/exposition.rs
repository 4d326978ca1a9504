//! Turns figures that are already at hand into Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::report::Distribution;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Default)]
pub struct Exposition(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    series: Vec<(Labels, Value)>,
}

#[derive(Debug)]
pub enum Value {
    Counter(u64),
    Gauge(f64),
    Histogram(Distribution),
}

impl Exposition {
    /// Names get `kdedup_` before them, and those of counters `_total` after.
    pub fn one(&mut self, name: &'static str, help: &'static str, value: Value) {
        self.many(name, help, [(Labels::new(), value)]);
    }

    pub fn many(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, Value)>,
    ) {
        self.0.push(Family { name, help, series: series.into_iter().collect() });
    }

    pub fn text(self) -> String {
        let mut registry = Registry::with_prefix("kdedup");
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, series } in &self.0 {
            let kind = match series.first() {
                Some((_, Value::Counter(_))) => MetricType::Counter,
                Some((_, Value::Gauge(_))) => MetricType::Gauge,
                Some((_, Value::Histogram(_))) => MetricType::Histogram,
                None => continue,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in series {
                if labels.is_empty() {
                    value.encode(&mut family)?;
                } else {
                    value.encode(&mut family.encode_family(labels)?)?;
                }
            }
        }
        Ok(())
    }
}

impl Value {
    pub fn flag(is_set: bool) -> Self {
        Self::Gauge(f64::from(u8::from(is_set)))
    }

    fn encode(&self, encoder: &mut prometheus_client::encoding::MetricEncoder) -> fmt::Result {
        match self {
            Self::Counter(n) => encoder.encode_counter::<NoLabelSet, _, u64>(n, None),
            Self::Gauge(value) => encoder.encode_gauge(value),
            Self::Histogram(Distribution { bounds_seconds, counts, sum_seconds }) => {
                let bounds = bounds_seconds.iter().copied().chain([f64::INFINITY]);
                let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
                encoder.encode_histogram::<NoLabelSet>(*sum_seconds, counts.iter().sum(), &buckets, None)
            }
        }
    }
}
