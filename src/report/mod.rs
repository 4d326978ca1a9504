//! What happened: metrics and the audit trail.

mod audit;
mod audit_file;
mod counters;
mod histogram;
mod labels;
mod topic;

pub use audit::{Audit, AuditEntry, AuditSettings};
pub use counters::{Counter, Report};
pub use histogram::Distribution;
pub use labels::{ConnectionFailure, Limit, Outcome};
pub use topic::TopicReport;
