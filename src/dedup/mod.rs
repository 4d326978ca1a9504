//! The decisions: which records to drop, and which sequence numbers the broker sees.

mod claim;
mod contents;
mod decide;
pub mod floor;
mod history;
mod ledger;
pub mod producer;
mod reasons;
mod safeguard;
mod settle;
mod store;
mod time;
mod trust;
mod twins;
mod window;
mod writing;

pub use claim::{Claim, ClaimId, ClaimState, Expired, Findings, Known, Probe, Settlement, Twin};
pub use contents::Contents;
pub use decide::{Attempt, Offer, Step, decide};
pub use history::{Era, RuleHistory, Standing};
pub use ledger::{Attempts, Decision, Ledger, Ledgers, Mode, Treatment, Verdicts};
pub use producer::Producer;
pub(crate) use reasons::labels;
pub use reasons::{Doubts, Refusal, Unsure};
pub use safeguard::Safeguard;
pub use settle::{Durability, Outcome, RETRY_EXPECTED_WITHIN, Settled, answer_dropped, settle};
pub use store::*;
pub use time::Time;
pub use window::{Coverage, Ends, Forgotten, Gap, Position, Positions, Window, WindowId, keep_earlier};
pub use writing::{Claimed, give_up, pass_unclaimed};
