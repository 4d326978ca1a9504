//! Reading and rewriting a batch's records, off the runtime's threads if there are many.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use crate::cluster::SchemaRegistry;
use crate::dedup::{Contents, Store, Treatment, Verdicts};
use crate::proxy::exchange::context::Shared;
use crate::report::Limit;
use crate::rules::{Identifier, Rule};
use crate::wire::WireError;
use crate::wire::batch::{Batch, Edit, Header, Numbering};
use crate::wire::message_set::is_message_set;

/// A record costs more to track than a small one does to send.
const RECORDS_A_REQUEST_MAX: u32 = 1_000_000;
/// What one request may have read on the runtime's own thread, where other connections wait for it:
/// about half a millisecond's work.
const INLINE_BYTES: usize = 1 << 20;
/// How much longer a byte takes if it is parsed than if it is only hashed.
const PARSING_COST: usize = 16;

/// What is left to one request's batches.
pub struct Budget {
    records: u32,
    inline_bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { records: RECORDS_A_REQUEST_MAX, inline_bytes: INLINE_BYTES }
    }
}

impl Budget {
    /// Whether a batch is read must not depend on its company, or its retry would not be recognised.
    pub fn postpones(&self, batch: &Header) -> bool {
        (self.records + 1..=RECORDS_A_REQUEST_MAX).contains(&(batch.count as u32))
    }
}

pub struct Inspected {
    pub rule: Option<Arc<Rule>>,
    pub contents: Contents,
    /// The decompressed records, until the batch is decided or has to wait.
    pub plain: Option<Vec<u8>>,
    pub heavy: bool,
    /// How many answers the schema registry had given before.
    answers: u64,
}

impl Inspected {
    pub fn bytes(&self) -> usize {
        let Contents { identities, keys, digests, .. } = &self.contents;
        (identities.len() + keys.len()) * 16 + digests.len() * 8
    }

    /// Whether reading the batch again would give the same.
    pub fn is_current(&self, rule: Option<&Arc<Rule>>, registry: &SchemaRegistry) -> bool {
        self.rule.as_ref().map(Arc::as_ptr) == rule.map(Arc::as_ptr)
            && !(self.contents.awaits_schema() && registry.answers() != self.answers)
    }
}

/// `None` if the batch fails its checksum, and is the broker's to turn down.
pub async fn inspect(
    shared: &Shared<impl Store>,
    bytes: &Bytes,
    (rule, partition): (Option<Arc<Rule>>, i32),
    budget: &mut Budget,
) -> Option<Inspected> {
    let (seed, limit) = (shared.store.seed(), shared.limits.decompressed_bytes);
    let answers = shared.registry.answers();
    if is_message_set(bytes) {
        let registry = shared.registry.clone();
        let (set, by, limits) = (bytes.clone(), rule.clone()?, (limit, budget.records));
        let job = move || {
            Contents::read_message_set(&set, Identifier::new(&by, &*registry, partition, seed), limits)
        };
        // Nothing tells how large it is before it is read.
        let contents = shared.run(true, job).await.unwrap_or_else(|_| Contents::unread(1));
        budget.records -= contents.keys.len() as u32;
        return Some(Inspected { rule, contents, plain: None, heavy: false, answers });
    }
    let batch = Batch::parse(bytes).ok().filter(Batch::crc_matches)?;
    let cost = if rule.as_ref().is_some_and(|rule| rule.identity.parses_value()) { PARSING_COST } else { 1 };
    let inline_bytes = budget.inline_bytes / cost;
    let allowed =
        budget.records.checked_sub(batch.header.count as u32).map(|left| budget.records = left).is_some();
    let mut read = match allowed && bytes.len() <= inline_bytes {
        true => read(bytes, (rule.as_deref(), &shared.registry), partition, seed, limit.min(inline_bytes)),
        false => Err(WireError::TooLarge { limit }),
    };
    let spent = read.as_ref().map_or(inline_bytes, |(_, plain)| plain.as_ref().map_or(bytes.len(), Vec::len));
    budget.inline_bytes = budget.inline_bytes.saturating_sub(spent * cost);
    let heavy = allowed && matches!(read, Err(WireError::TooLarge { .. }));
    if heavy {
        let (bytes, rule, registry) = (bytes.clone(), rule.clone(), shared.registry.clone());
        let job = move || {
            self::read(&bytes, (rule.as_deref(), &registry), partition, seed, limit)
                .map(|(contents, _)| (contents, None))
        };
        read = shared.run(true, job).await;
    }
    let (contents, plain) = read.unwrap_or_else(|error| {
        if matches!(error, WireError::TooLarge { .. }) {
            shared.report.limit_reached(Limit::DecompressedBytes);
        }
        tracing::debug!(%error, "a batch passes unread");
        (Contents::unreadable(&batch, seed), None)
    });
    Some(Inspected { rule, contents, plain, heavy, answers })
}

/// The batch as the broker is to get it, or `None` if that is as it came.
pub async fn rewrite<S>(
    shared: &Shared<S>,
    bytes: &Bytes,
    inspected: &mut Inspected,
    verdicts: &Arc<Verdicts>,
    numbering: Numbering,
) -> Result<Option<Vec<u8>>, WireError> {
    let edit = match verdicts.treatment {
        Treatment::Drop if !verdicts.duplicates.is_empty() => Edit::Remove,
        Treatment::Tag if !verdicts.duplicates.is_empty() => Edit::Tag,
        _ => return renumber(bytes, numbering),
    };
    let (bytes, plain, verdicts) = (bytes.clone(), inspected.plain.take(), verdicts.clone());
    let limit = shared.limits.decompressed_bytes;
    let job = move || {
        let batch = Batch::parse(&bytes)?;
        let plain = plain.map_or_else(|| batch.plain(limit), |plain| Ok(Cow::Owned(plain)))?;
        let mut out = Vec::with_capacity(bytes.len());
        batch.write_edited(&plain, edit, verdicts.indexes(), numbering, &mut out)?;
        Ok(Some(out))
    };
    shared.run(inspected.heavy, job).await
}

pub fn renumber(bytes: &[u8], numbering: Numbering) -> Result<Option<Vec<u8>>, WireError> {
    if is_message_set(bytes) {
        return Ok(None);
    }
    let batch = Batch::parse(bytes)?;
    Ok((batch.header.numbering != numbering).then(|| {
        let mut out = Vec::new();
        batch.write_renumbered(numbering, &mut out);
        out
    }))
}

fn read(
    bytes: &[u8],
    (rule, registry): (Option<&Rule>, &SchemaRegistry),
    partition: i32,
    seed: u64,
    limit: usize,
) -> Result<(Contents, Option<Vec<u8>>), WireError> {
    let batch = Batch::parse(bytes)?;
    let plain = batch.plain(limit)?;
    let identifier = rule.map(|rule| Identifier::new(rule, registry, partition, seed));
    let contents = Contents::read(&batch, &plain, identifier, seed)?;
    Ok((contents, if let Cow::Owned(plain) = plain { Some(plain) } else { None }))
}
