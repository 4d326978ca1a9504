//! What happened: metrics and the audit trail.
