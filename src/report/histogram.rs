//! Durations counted in fixed buckets, without a lock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Counter;

const fn micros<const N: usize>(values: [u64; N]) -> [Duration; N] {
    let mut bounds = [Duration::ZERO; N];
    let mut index = 0;
    while index < N {
        bounds[index] = Duration::from_micros(values[index]);
        index += 1;
    }
    bounds
}

pub const BUCKETS: usize = 12;

const SECOND: u64 = 1_000_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;

pub const LATENCY_BOUNDS: [Duration; BUCKETS] =
    micros([10, 25, 50, 100, 250, 500, 1_000, 5_000, 25_000, 100_000, SECOND, 10 * SECOND]);

/// Windows that people would choose.
pub const AGE_BOUNDS: [Duration; BUCKETS] = micros([
    SECOND / 10,
    SECOND,
    10 * SECOND,
    30 * SECOND,
    MINUTE,
    5 * MINUTE,
    10 * MINUTE,
    30 * MINUTE,
    HOUR,
    6 * HOUR,
    24 * HOUR,
    7 * 24 * HOUR,
]);

#[derive(Debug)]
pub struct Histogram<const N: usize> {
    within: [Counter; N],
    beyond: Counter,
    sum_micros: Counter,
}

/// A histogram at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    /// Each bucket's inclusive upper bound.
    pub bounds_seconds: Vec<f64>,
    /// Not cumulative. The last counts what is beyond every bound.
    pub counts: Vec<u64>,
    pub sum_seconds: f64,
}

impl<const N: usize> Histogram<N> {
    pub fn observe(&self, bounds: &[Duration; N], values: impl IntoIterator<Item = Duration>) {
        let (mut within, mut beyond, mut sum) = ([0; N], 0, Duration::ZERO);
        for value in values {
            *within.get_mut(bounds.partition_point(|&bound| bound < value)).unwrap_or(&mut beyond) += 1;
            sum = sum.saturating_add(value);
        }
        self.within.iter().zip(within).for_each(|(counter, n)| counter.add(n));
        self.beyond.add(beyond);
        // Wrapping after 584,000 years in total looks like a restart to Prometheus, which copes.
        self.sum_micros.add(sum.as_micros() as u64);
    }

    pub fn read(&self, bounds: &[Duration; N]) -> Distribution {
        Distribution {
            bounds_seconds: bounds.iter().map(|bound| bound.as_micros() as f64 / 1e6).collect(),
            counts: self.within.iter().chain([&self.beyond]).map(Counter::get).collect(),
            sum_seconds: self.sum_micros.get() as f64 / 1e6,
        }
    }
}

impl<const N: usize> Default for Histogram<N> {
    fn default() -> Self {
        Self {
            within: std::array::from_fn(|_| Counter::default()),
            beyond: Counter::default(),
            sum_micros: Counter::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_on_a_bound_is_within_it() {
        let histogram = Histogram::default();
        let bounds = micros([SECOND, MINUTE]);
        histogram.observe(&bounds, [0, 1, 2, 60, 61].map(Duration::from_secs));
        let expected =
            Distribution { bounds_seconds: vec![1.0, 60.0], counts: vec![2, 2, 1], sum_seconds: 124.0 };
        assert_eq!(histogram.read(&bounds), expected);
    }
}
