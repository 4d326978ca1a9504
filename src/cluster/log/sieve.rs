//! A real topic's log, read through its rule.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{Stream, stream};

use super::access::Offsets;
use super::{At, Isolation, Log, LogError, Page, Reader, Seen, Sifted, Source, Topic, joined};
use crate::cluster::SchemaRegistry;
use crate::dedup::Time;
use crate::rules::{Identifier, Rule};
use crate::store::Clock;
use crate::wire::batch::TAG_HEADER;

#[derive(Clone)]
pub struct Sieve {
    pub log: Arc<Log>,
    pub topic: Arc<Topic>,
    pub rule: Arc<Rule>,
    pub registry: Arc<SchemaRegistry>,
    pub seed: u64,
    pub clock: Clock,
}

impl Source for Sieve {
    fn now(&self) -> Time {
        self.clock.now()
    }

    fn wall_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
    }

    async fn pause(&self, span: Duration) {
        tokio::time::sleep(span).await;
    }

    async fn offsets(&self, at: At) -> Result<Offsets, LogError> {
        self.log.offsets(&self.topic, at).await
    }

    async fn offset(&self, partition: i32, at: At) -> Result<Option<i64>, LogError> {
        self.log.offset(&self.topic, partition, at).await
    }

    fn pages(
        &self,
        partition: i32,
        offsets: Range<i64>,
        isolation: Isolation,
    ) -> impl Stream<Item = Result<Sifted, LogError>> {
        let reader = Reader::new(&self.log, &self.topic, partition, offsets, isolation);
        stream::try_unfold(reader, move |mut reader| async move {
            let Some(page) = reader.next().await? else { return Ok(None) };
            let sieve = self.clone();
            let sifting = tokio::task::spawn_blocking(move || sieve.sift(&page, partition, isolation));
            Ok(Some((joined(sifting).await?, reader)))
        })
    }
}

impl Sieve {
    fn sift(&self, page: &Page, partition: i32, isolation: Isolation) -> Result<Sifted, LogError> {
        let (registry, mut records) = (self.registry.patient(), Vec::new());
        let mut identifier = Identifier::new(&self.rule, &registry, partition, self.seed);
        let unreadable = page.visit(|logged| {
            records.push(Seen {
                offset: logged.offset,
                timestamp: logged.timestamp,
                producer: logged.producer,
                committed: !logged.transactional || isolation == Isolation::Committed,
                is_tagged: logged.record.headers().last() == Some((TAG_HEADER.0, Some(TAG_HEADER.1))),
                record: identifier.identify(&logged.record),
            });
        });
        registry.outcome()?;
        let sifted = Sifted {
            records,
            markers: page.markers().collect(),
            offsets: page.offset_count(),
            unreadable: unreadable.first().map(|batch| batch.cause),
        };
        Ok(sifted.with_commits_noted())
    }
}
