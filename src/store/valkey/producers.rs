//! Producers and their ledgers. A producer is one key, trusted for one generation of its group.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::Valkey;
use super::catalog::{damaged, decode};
use super::link::Fault;
use super::scripts::{READ, SAVE};
use super::session::View;
use crate::dedup::{Catalog as _, ProducerState, Time, TopicPartition};
use crate::store::RenumberedProducer;
use crate::store::format::valkey::encode;

/// How many renumbered ledgers `status` asks for, over all groups.
const RENUMBERED_LISTED_MAX: usize = 4096;

/// A renumbered ledger: its producer's id and client id, whether that is transactional, and the partition.
type Label = (i64, Option<Arc<str>>, bool, TopicPartition);

type Stored = Option<Vec<u8>>;

fn field(partition: Option<&TopicPartition>) -> String {
    partition.map(|TopicPartition { topic, partition }| format!("{partition}:{topic}")).unwrap_or_default()
}

fn versioned<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<(u64, T), Fault> {
    let (version, value) = bytes.split_first_chunk().ok_or_else(damaged)?;
    Ok((u64::from_be_bytes(*version), decode(value)?))
}

impl Valkey {
    pub(super) async fn load_producer(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        now: Time,
    ) -> Result<ProducerState, Fault> {
        let view = self.session().await?;
        let ((group, key), field) = (self.keys.producer(id), field(partition));
        let arguments = [&b"HMGET"[..], b"token", b"head", field.as_bytes()];
        let (token, head, ledgers): (Stored, Stored, Stored) =
            self.fenced(&view, (&READ, group), &[key], &arguments).await?;
        let generation = view.catalog.head.generations[group];
        // So what was found missing in one generation cannot be saved in the next.
        let absent = u64::from_be_bytes(generation.token);
        let lost_until = generation.since.max(now - self.producer_idle);
        let (versions, unseen_until) = ((absent, absent), self.unseen_until(&view, now));
        let mut state = ProducerState { versions, lost_until, unseen_until, ..ProducerState::default() };
        if let Some(head) = head.filter(|_| token.is_some_and(|token| token == generation.token)) {
            (state.versions.0, state.producer) = versioned(&head)?;
            if let Some(ledgers) = ledgers {
                (state.versions.1, state.ledgers) = versioned(&ledgers)?;
            }
        }
        Ok(state)
    }

    pub(super) async fn save_producer(
        &self,
        id: i64,
        partition: Option<&TopicPartition>,
        state: ProducerState,
        now: Time,
    ) -> Result<bool, Fault> {
        let view = self.session().await?;
        let ((group, key), field) = (self.keys.producer(id), field(partition));
        let (producer, ledgers) = (&state.producer, &state.ledgers);
        let with_ledgers = partition.map(|partition| (partition, ledgers)).into_iter();
        let renumbered =
            RenumberedProducer::of(id, producer, with_ledgers, std::time::Duration::ZERO).is_some();
        let label = partition
            .map(|partition| encode(&(id, &producer.client_id, producer.transaction.is_some(), partition)));
        let versions = [state.versions.0, state.versions.1].map(u64::to_be_bytes);
        let (now, idle) = (now.0.to_string(), self.producer_idle.as_millis().max(1).to_string());
        let listed = format!("{id}:{field}");
        let arguments = [
            versions.as_flattened(),
            &self.unique().to_be_bytes(),
            &encode(producer),
            now.as_bytes(),
            idle.as_bytes(),
            field.as_bytes(),
            &encode(ledgers),
            listed.as_bytes(),
            &label.unwrap_or_default(),
            if renumbered { b"1" } else { b"0" },
        ];
        self.fenced(
            &view,
            (&SAVE, group),
            &[&[key][..], &self.keys.ledger_indexes(group)].concat(),
            &arguments,
        )
        .await
    }

    /// The number of ledgers, and the producers that depend on theirs.
    pub(super) async fn ledger_status(
        &self,
        view: &View,
        now: Time,
    ) -> Result<(u64, Vec<RenumberedProducer>), Fault> {
        let (since, listed) =
            ((now - self.producer_idle).0, (RENUMBERED_LISTED_MAX / view.groups.len()) as isize);
        let ask = async |group| {
            let ([ledgers, renumbered], mut asking) = (self.keys.ledger_indexes(group), redis::pipe());
            asking
                .zcount(ledgers, since, "+inf")
                .zrevrangebyscore_limit_withscores(renumbered, "+inf", since, 0, listed);
            view.groups[group].pipeline::<(u64, Vec<(Vec<u8>, f64)>)>(&asking).await
        };
        let (mut count, mut producers) = (0, BTreeMap::new());
        for (ledgers, renumbered) in try_join_all((0..view.groups.len()).map(ask)).await? {
            count += ledgers;
            for (label, used_at) in renumbered {
                let (producer_id, client_id, transactional, partition): Label = decode(&label)?;
                let producer = producers.entry(producer_id).or_insert_with(|| RenumberedProducer {
                    producer_id,
                    client_id: client_id.as_deref().unwrap_or_default().to_owned(),
                    transactional,
                    partitions: Vec::new(),
                    idle: now.since(Time(used_at as u64)),
                });
                producer.partitions.push(partition);
                producer.partitions.sort_unstable();
            }
        }
        let mut producers: Vec<_> = producers.into_values().collect();
        producers.sort_by_key(|producer| producer.idle);
        Ok((count, producers))
    }
}
