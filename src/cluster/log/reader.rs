//! Reads a range of one partition, a page at a time, fetching the next while the caller works.

use std::ops::Range;
use std::sync::Arc;

use kafka_protocol::error::ResponseError;
use tokio_util::task::AbortOnDropHandle;

use super::{At, Isolation, Log, LogError, Page, Topic};

const PAGE_BYTES_MIN: usize = 32 << 10;
const PAGE_BYTES_MAX: usize = 2 << 20;

/// Holds at most one page besides the one it last returned.
pub struct Reader {
    source: Source,
    unread: Range<i64>,
    page_bytes: usize,
    /// What an offset took in the last page, so that little is fetched beyond the range.
    bytes_per_offset: usize,
    fetching: Option<AbortOnDropHandle<Result<Page, LogError>>>,
}

#[derive(Clone)]
struct Source {
    log: Arc<Log>,
    topic: Arc<Topic>,
    partition: i32,
    isolation: Isolation,
}

impl Reader {
    /// `offsets` must end at or below what `isolation` can see. Those that retention has removed
    /// are passed over.
    pub fn new(
        log: &Arc<Log>,
        topic: &Arc<Topic>,
        partition: i32,
        offsets: Range<i64>,
        isolation: Isolation,
    ) -> Self {
        let source = Source { log: log.clone(), topic: topic.clone(), partition, isolation };
        Self { source, unread: offsets, page_bytes: PAGE_BYTES_MAX, bytes_per_offset: 1024, fetching: None }
    }

    /// Asks for smaller pages, where many readers are open at once.
    pub fn with_page_bytes(mut self, bytes: usize) -> Self {
        self.page_bytes = bytes.clamp(PAGE_BYTES_MIN, PAGE_BYTES_MAX);
        self
    }

    /// `None` at the end of the range.
    pub async fn next(&mut self) -> Result<Option<Page>, LogError> {
        let Some(fetching) = self.fetching.take().or_else(|| self.fetch()) else { return Ok(None) };
        let page = super::joined(fetching).await?;
        self.unread.start = page.offsets.end;
        self.bytes_per_offset = page.bytes_per_offset();
        self.fetching = self.fetch();
        Ok(Some(page))
    }

    fn fetch(&self) -> Option<AbortOnDropHandle<Result<Page, LogError>>> {
        let left = usize::try_from(self.unread.end - self.unread.start).ok().filter(|&left| left > 0)?;
        let expected = match left {
            // A broker sends the first batch whole, however little is asked for.
            1 => 1,
            _ => left.saturating_mul(self.bytes_per_offset).saturating_add(PAGE_BYTES_MIN),
        };
        let page = self.source.clone().page(self.unread.clone(), expected.min(self.page_bytes) as i32);
        Some(AbortOnDropHandle::new(tokio::spawn(page)))
    }
}

impl Source {
    /// The page covers at least one offset.
    async fn page(self, wanted: Range<i64>, bytes: i32) -> Result<Page, LogError> {
        self.log.retrying(&self.topic, || self.try_page(wanted.clone(), bytes)).await
    }

    async fn try_page(&self, wanted: Range<i64>, bytes: i32) -> Result<Page, LogError> {
        let Self { log, topic, partition, isolation } = self;
        let (partition, offset) = (*partition, wanted.start);
        let fetched = log.try_fetch(topic, partition, offset, *isolation, bytes).await?;
        if fetched.error_code == ResponseError::OffsetOutOfRange.code() {
            return match log.offset(topic, partition, At::Start).await? {
                Some(start) if start > offset => Ok(Page::empty(offset..start.min(wanted.end))),
                _ => Err(LogError::Truncated { topic: topic.name.clone(), partition, offset }),
            };
        }
        // A new leader's high watermark can lag behind the old one's for a moment.
        Page::new(fetched, wanted).ok_or_else(|| LogError::Stalled {
            topic: topic.name.clone(),
            partition,
            offset,
        })
    }
}
