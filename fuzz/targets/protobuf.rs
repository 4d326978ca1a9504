#![no_main]

use kdedup_fuzz::schemas::{check_protobuf, protobuf_seeds};

libfuzzer_sys::fuzz_target!(init: kdedup_fuzz::plant(protobuf_seeds), |input: &[u8]| check_protobuf(input));
