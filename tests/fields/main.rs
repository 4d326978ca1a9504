//! `field:` and `field-except:` on Avro, Protobuf and JSON values, and the client of the schema registry.

mod avro;
#[path = "../kafka/support/fake_registry.rs"]
#[allow(dead_code, reason = "the tests on Kafka use the rest")]
mod fake_registry;
mod framing;
mod oracle;
mod protobuf;
mod registry;

use kdedup::rules::value::{Fault, SchemaFile};

/// The identity as people read it, `-` for none, or the fault.
fn shown(file: &SchemaFile, identity: &str, value: &[u8]) -> String {
    as_text(oracle::read(file, identity, value))
}

fn as_text(read: Result<String, Option<Fault>>) -> String {
    read.unwrap_or_else(|fault| fault.map_or("-".to_owned(), |fault| format!("{fault:?}")))
}
