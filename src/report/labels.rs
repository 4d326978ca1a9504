//! The fixed values of metric labels.

use crate::dedup::labels;

labels! {
    /// What became of a record of a topic with a rule. Each record has exactly one.
    Outcome {
        Forwarded = "forwarded",
        Dropped = "dropped",
        Tagged = "tagged",
        /// A duplicate that was only counted.
        Observed = "observed",
        NoIdentity = "no_identity",
    }
}

labels! {
    /// A bound that a client ran into.
    Limit {
        Connections = "connections",
        FrameBytes = "frame_bytes",
        BufferedBytes = "buffered_bytes",
        OpenRequests = "open_requests",
        DecompressedBytes = "decompressed_bytes",
        Ledgers = "ledgers",
        HandshakeTimeout = "handshake_timeout",
        StallTimeout = "stall_timeout",
        IdleTimeout = "idle_timeout",
    }
}

labels! {
    /// Why a connection ended other than by a peer's own choice.
    ConnectionFailure {
        BrokerUnreachable = "broker_unreachable",
        ClientTls = "client_tls",
        ClientFrame = "client_frame",
        BrokerFrame = "broker_frame",
    }
}
