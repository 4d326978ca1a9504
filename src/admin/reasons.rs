//! The reasons why a duplicate may pass, in plain words. `status` and the page show them beside the labels.

use crate::dedup::Unsure;

pub fn meaning(reason: Unsure) -> &'static str {
    match reason {
        Unsure::InDoubt => "a write got no answer, and the log did not show whether it had landed",
        Unsure::OpenTransaction => "the twin is in another producer's open transaction",
        Unsure::TwinInFlight => "the twin was still being written, and the request could not wait",
        Unsure::UnderReplicated => "too few replicas were in sync to rely on the write",
        Unsure::Unverified => "the broker did not say whether the client may write the topic",
        Unsure::Unreadable => "the batch is damaged, too large, or in a format from before Kafka 0.11",
        Unsure::UnknownProducer => "the proxy had no record of the producer's earlier batches",
        Unsure::Retried => "a producer retried a batch, which must keep the records of its first try",
        Unsure::BelowFloor => {
            "the key was deleted or set back after the twin, so a drop could leave it wrong"
        }
        Unsure::Evicted => "the identity was forgotten early, at the memory or disk limit",
        Unsure::Warming => "the window was still being restored or read from the log",
        Unsure::StoreAway => "the shared store, another replica or the disk could not be reached",
        Unsure::Braked => "this replica has stopped enforcing the rule, ahead of the others",
        Unsure::RegistryAway => "the schema registry was down or slow, or refused the login",
        Unsure::UnknownSchema => {
            "the schema registry does not have the value's schema, or no registry is set"
        }
        Unsure::UnusableSchema => "the value's schema cannot be parsed, or is too large",
        Unsure::SchemaMismatch => "the value does not match its schema",
    }
}
