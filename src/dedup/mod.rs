//! The decisions: which records to drop, and which sequence numbers the broker sees.

mod contents;
mod decide;
mod history;
mod ledger;
mod packed;
pub mod producer;
mod reasons;
mod safeguard;
mod settle;
mod store;
mod time;
mod trust;
mod twins;

pub use contents::Contents;
pub use decide::{Attempt, Offer, Step, bury_unclaimed, decide};
pub use history::{Era, RuleHistory, Standing};
pub use ledger::{Attempts, Decision, Ledger, Ledgers, Mode, Treatment, Verdicts};
pub use producer::Producer;
pub(crate) use reasons::labels;
pub use reasons::{Refusal, Unsure};
pub use safeguard::Safeguard;
pub use settle::{Durability, Outcome, RETRY_EXPECTED_WITHIN, answer_dropped, settle};
pub use store::*;
pub use time::Time;
pub use twins::{Doubts, bury_again};
