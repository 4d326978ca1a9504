#![no_main]

use kdedup_fuzz::batches::{check, seeds};

libfuzzer_sys::fuzz_target!(init: kdedup_fuzz::plant(seeds), |input: &[u8]| check(input));
