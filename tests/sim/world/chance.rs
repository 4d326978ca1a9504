//! The source of every choice in a run.

use std::time::Duration;

/// Choices come from a script while that lasts, so that a fuzzer can steer, and then from a seed.
pub struct Chance {
    script: std::vec::IntoIter<u8>,
    rng: fastrand::Rng,
}

impl Chance {
    pub fn new(seed: u64, script: &[u8]) -> Self {
        Self { script: Vec::from(script).into_iter(), rng: fastrand::Rng::with_seed(seed) }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        match self.script.next() {
            Some(byte) => usize::from(byte) * bound / 256,
            None => self.rng.u64(..bound as u64) as usize,
        }
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn millis(&mut self, max: usize) -> Duration {
        Duration::from_millis(self.below(max + 1) as u64)
    }

    pub fn bits(&mut self) -> u64 {
        self.rng.u64(..)
    }
}
