//! The decisions: which records to drop, and which sequence numbers the broker sees.
//!
//! The rules are pure functions, each with a table of tests beside it: `sequence` (a producer's
//! order), `twins` and `floor` (what is a duplicate), `apply` (ledgers) and `transaction`.
//! `decide`, `writing`, `settle` and `producer` take their questions to the store.

mod apply;
mod claim;
mod contents;
mod decide;
mod decision;
mod failures;
pub mod floor;
mod history;
mod ledger;
mod offer;
pub mod producer;
mod reasons;
mod sequence;
mod settle;
mod standing;
mod stopgap;
mod store;
#[cfg(test)]
mod tests;
mod time;
pub mod trail;
mod transaction;
mod twins;
mod window;
mod writing;

pub use apply::RETRY_EXPECTED_WITHIN;
pub use claim::{
    Claim, ClaimId, ClaimState, Expired, Findings, InTransaction, Known, Probe, Settlement, Twin,
};
pub use contents::Contents;
pub use decide::decide;
pub use decision::{Attempted, Attempts, ClaimIds, Decision, Progress, Treatment, Verdicts};
pub use failures::{Arrival, Earlier, Failure, Failures, PartitionKey, partition_key};
pub use history::{DropHistory, Revision, RuleHistory};
pub use ledger::{Edited, Ledger, Ledgers, Mode};
pub use offer::{Access, Attempt, FreshId, InLedger, Offer, Patience, Step, Stop};
pub use reasons::{Doubts, Refusal, Unsure};
pub use settle::{Durability, Outcome, Settled, answer_dropped, note_own, settle};
pub use standing::{Standing, standings};
pub use stopgap::Stopgap;
pub use store::*;
pub use time::Time;
pub use transaction::{EndOutcome, EndRequest, Ending, Producer, Sealed, Transaction, transaction_name};
pub use window::{
    Backfill, Coverage, Ends, Forgotten, ForgottenIds, Position, Positions, Window, WindowId, keep_earlier,
};
pub use writing::{Claimed, give_up, pass_unclaimed};
