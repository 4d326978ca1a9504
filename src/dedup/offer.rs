//! What a connection asks about a batch, and what it is told to do.

use std::sync::Arc;
use std::time::Duration;

use super::{ClaimId, Claimed, Contents, DropHistory, Earlier, Refusal, TopicId, TopicPartition, Verdicts};
use crate::rules::Rule;
use crate::wire::batch::Numbering;

/// A batch, and all that its connection knows about it.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    pub partition: &'a TopicPartition,
    pub access: Access,
    pub rule: Option<&'a Rule>,
    pub drop_history: DropHistory,
    pub client_id: &'a str,
    pub numbering: Numbering,
    /// For a transactional batch, a hash of the transactional id.
    pub transactional: Option<u64>,
    /// Whether the partition joins the transaction only by being written to.
    pub joins_by_writing: bool,
    pub contents: &'a Contents,
    pub earlier: Earlier,
    pub patience: Patience,
    pub fresh_id: FreshId,
    /// How long the broker may take to answer.
    pub lease: Duration,
}

/// What the broker has said of the client and the topic. A batch that goes to the broker whole needs
/// nothing: the broker's answer is the authority. Only what the proxy answers by itself does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It has not been asked lately. With the topic's id, if the request names the topic by that.
    Unchecked(Option<TopicId>),
    /// The client may write the topic, which has this id: all zeros on a broker that has none.
    Confirmed(TopicId),
    /// Asking has failed.
    Unverified,
}

/// What can be done with a batch that should not be sent yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// It can wait, or be refused for its client to retry.
    Retries,
    /// It has `acks=0`, so a refusal would lose it.
    Waits,
    /// The same, and it can wait no longer.
    MustGo,
}

/// A producer id that nothing has been written under on this partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreshId {
    Unasked,
    Issued(i64, i16),
    /// An id begins one ledger only, and a save that seemed to fail may have begun the store's.
    IssuedForStopgap(i64, i16),
    /// There is no time left to ask, or the client has gone: its batch may then be older than what it
    /// has sent since, elsewhere.
    Unavailable,
}

#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the usual one, and a box would cost each batch"
)]
pub enum Step {
    /// Send the records that the verdicts keep, then `settle`. If they keep none, call
    /// `answer_dropped` when the reply is due.
    Go(Attempt),
    Stop(Stop),
}

/// Every step that leaves nothing to settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Send the batch as it is, or with other numbering.
    Pass(Numbering),
    /// A retry of an acknowledged batch, with its base offset if that is known and true.
    Acknowledged(Option<i64>),
    /// Offer it again later: once this claim has changed, if one is named.
    Wait(Refusal, Option<ClaimId>),
    /// Have the client retry.
    Refuse(Refusal),
    /// Answer with this error, as the broker would.
    Reject(i16),
    /// Offer it again once the broker has been asked.
    NeedsAccess,
    /// Offer it again with a fresh id, once the client's earlier batches are acknowledged.
    NeedsFreshId,
    NeedsFreshIdForStopgap,
    /// Close the connection, so that the client sends the failed batch before this one.
    ResendInOrder,
}

#[derive(Debug)]
pub struct Attempt {
    pub partition: TopicPartition,
    pub client: Numbering,
    pub upstream: Numbering,
    pub transactional: bool,
    pub verdicts: Arc<Verdicts>,
    pub kept: u32,
    /// `None` if the batch goes without the window.
    pub claimed: Option<Claimed>,
    pub ledger: InLedger,
    /// Brokers expire a producer by its records' timestamps, unless it is in a transaction. So one
    /// that writes old records can be forgotten between any two batches.
    pub backdated: bool,
}

/// The decision that an attempt belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InLedger {
    /// Its producer is not idempotent, or the store is away.
    No,
    Followed(u64),
    /// The client's sequences depend on the ledger, so every outcome must be saved.
    Renumbered(u64),
    /// The store is away, and the ledger is this process's own.
    Stopgap(u64),
}

impl Access {
    pub fn topic_id(self) -> Option<TopicId> {
        if let Self::Confirmed(id) | Self::Unchecked(Some(id)) = self { Some(id) } else { None }
    }

    pub fn is_unchecked(self) -> bool {
        matches!(self, Self::Unchecked(_))
    }
}

impl InLedger {
    pub fn decision(self) -> Option<u64> {
        match self {
            Self::No => None,
            Self::Followed(decision) | Self::Renumbered(decision) | Self::Stopgap(decision) => Some(decision),
        }
    }
}
