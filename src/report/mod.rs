//! What happened: metrics and the audit trail.

mod audit;
mod audit_file;
mod counter;
mod counters;
mod histogram;
mod labels;
mod topic;

pub use audit::{Audit, AuditEntry, AuditSettings};
pub use audit_file::AuditLines;
pub use counter::Counter;
pub use counters::Report;
pub use histogram::Distribution;
pub use labels::{ConnectionFailure, Limit, Outcome};
pub use topic::TopicReport;
