#![no_main]

use kdedup_fuzz::schemas::{avro_seeds, check_avro};

libfuzzer_sys::fuzz_target!(init: kdedup_fuzz::plant(avro_seeds), |input: &[u8]| check_avro(input));
