//! Reading and rewriting a batch's records, off the runtime's threads if there are many.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use super::{Exchange, Shared};
use crate::dedup::{Contents, Store, Treatment, Verdicts};
use crate::report::Limit;
use crate::rules::Rule;
use crate::wire::WireError;
use crate::wire::batch::{Batch, Edit, Numbering};
use crate::wire::message_set::is_message_set;

/// A record costs more to track than a small one does to send.
pub const RECORDS_A_REQUEST_MAX: u32 = 1_000_000;

pub struct Inspected {
    pub rule: Option<Arc<Rule>>,
    pub contents: Contents,
    /// The decompressed records, until the batch is decided or has to wait.
    pub plain: Option<Vec<u8>>,
    pub heavy: bool,
}

impl Inspected {
    pub fn bytes(&self) -> usize {
        let Contents { identities, keys, digests, .. } = &self.contents;
        (identities.len() + keys.len()) * 16 + digests.len() * 8
    }

    pub fn is_by(&self, rule: Option<&Arc<Rule>>) -> bool {
        self.rule.as_ref().map(Arc::as_ptr) == rule.map(Arc::as_ptr)
    }
}

impl<S: Store> Exchange<S> {
    /// `None` if the batch fails its checksum, and is the broker's to turn down.
    pub(super) async fn inspect(
        &mut self,
        bytes: &Bytes,
        rule: Option<Arc<Rule>>,
        partition: i32,
        records_left: &mut u32,
    ) -> Option<Inspected> {
        let (seed, limit) = (self.shared.store.seed(), self.shared.limits.decompressed_bytes);
        if is_message_set(bytes) {
            let (set, by, limits) = (bytes.clone(), rule.clone()?, (limit, *records_left));
            let job = move || Contents::read_message_set(&set, (&by, partition, seed), limits);
            // Nothing tells how large it is before it is read.
            let contents = self.shared.run(true, job).await.unwrap_or_else(|_| Contents::unread(1));
            *records_left -= contents.keys.len() as u32;
            return Some(Inspected { rule, contents, plain: None, heavy: false });
        }
        let batch = Batch::parse(bytes).ok().filter(Batch::crc_matches)?;
        let inline_limit = limit.min(self.inline_bytes_left);
        let too_large = Err(WireError::TooLarge { limit });
        let allowed =
            records_left.checked_sub(batch.header.count as u32).map(|left| *records_left = left).is_some();
        let mut read = match allowed && bytes.len() <= self.inline_bytes_left {
            true => read(bytes, rule.as_deref(), partition, seed, inline_limit),
            false => too_large,
        };
        let spent =
            read.as_ref().map_or(inline_limit, |(_, plain)| plain.as_ref().map_or(bytes.len(), Vec::len));
        self.inline_bytes_left = self.inline_bytes_left.saturating_sub(spent);
        let heavy = allowed && matches!(read, Err(WireError::TooLarge { .. }));
        if heavy {
            let (bytes, rule) = (bytes.clone(), rule.clone());
            let job = move || {
                self::read(&bytes, rule.as_deref(), partition, seed, limit)
                    .map(|(contents, _)| (contents, None))
            };
            read = self.shared.run(true, job).await;
        }
        let (contents, plain) = read.unwrap_or_else(|error| {
            if matches!(error, WireError::TooLarge { .. }) {
                self.shared.report.limit_reached(Limit::DecompressedBytes);
            }
            tracing::debug!(%error, "a batch passes unread");
            (Contents::unreadable(&batch, seed), None)
        });
        Some(Inspected { rule, contents, plain, heavy })
    }
}

impl<S> Shared<S> {
    /// The batch as the broker is to get it, or `None` if that is as it came.
    pub(super) async fn rewrite(
        &self,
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
        let limit = self.limits.decompressed_bytes;
        let job = move || {
            let batch = Batch::parse(&bytes)?;
            let plain = plain.map_or_else(|| batch.plain(limit), |plain| Ok(Cow::Owned(plain)))?;
            let mut out = Vec::with_capacity(bytes.len());
            batch.write_edited(&plain, edit, verdicts.indexes(), numbering, &mut out)?;
            Ok(Some(out))
        };
        self.run(inspected.heavy, job).await
    }

    /// Runs a heavy job on a thread of its own. The simulation has no runtime, and runs it in place.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        heavy: bool,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let Some(runtime) = heavy.then(|| tokio::runtime::Handle::try_current().ok()).flatten() else {
            return job();
        };
        let _turn = self.heavy_jobs.acquire().await;
        crate::store::joined(runtime.spawn_blocking(job).await).await
    }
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
    rule: Option<&Rule>,
    partition: i32,
    seed: u64,
    limit: usize,
) -> Result<(Contents, Option<Vec<u8>>), WireError> {
    let batch = Batch::parse(bytes)?;
    let plain = batch.plain(limit)?;
    let contents = Contents::read(&batch, &plain, rule, partition, seed)?;
    Ok((contents, if let Cow::Owned(plain) = plain { Some(plain) } else { None }))
}
