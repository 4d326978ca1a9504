//! kdedup between real clients and real Kafka. Run with `cargo test --test kafka`.

mod support;

mod bounded;
mod brokers;
mod chaos;
mod clients;
mod conformance;
mod debezium;
mod deployment;
mod fields;
mod harness;
mod log_reader;
mod network;
mod no_loss;
mod no_way_round;
mod once;
mod operations;
mod pipelines;
mod produce;
mod relaying;
mod replicas;
mod restarts;
mod security;
mod state;
mod tables;
mod transactions;
mod upgrade;
