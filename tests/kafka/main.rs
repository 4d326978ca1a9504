//! kdedup between real clients and real Kafka. Run with `cargo test --test kafka`.

#[expect(dead_code, reason = "temporary, until every helper has its test")]
mod support;

mod harness;
mod log_reader;
mod pipelines;
