//! The fixed values of metric labels.

use strum::{IntoStaticStr, VariantArray};

/// What became of a record of a topic with a rule. Each record has exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Outcome {
    Forwarded,
    Dropped,
    Tagged,
    /// A duplicate that was only counted.
    Observed,
    NoIdentity,
}

/// A bound that a client ran into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Limit {
    Connections,
    FrameBytes,
    BufferedBytes,
    OpenRequests,
    DecompressedBytes,
    Ledgers,
    HandshakeTimeout,
    StallTimeout,
    IdleTimeout,
}

/// Why a connection ended other than by a peer's own choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum ConnectionFailure {
    BrokerUnreachable,
    ClientTls,
    ClientFrame,
    BrokerFrame,
    UnwrittenWithoutAcks,
}
