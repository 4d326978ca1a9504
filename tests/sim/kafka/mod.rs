//! A model of a Kafka cluster. tests/kafka/conformance.rs holds it against the real one.

pub mod code;
mod coordinator;
pub mod frames;
pub mod partition;
mod requests;

use std::time::Duration;

use kdedup::dedup::Time;
use kdedup::wire::batch::Numbering;

pub use self::coordinator::Producer;
use self::coordinator::Transactional;
use self::frames::Record;
pub use self::partition::sequence_after;
use self::partition::{Partition, Stored};
pub use self::requests::{BROKER_HOST, Mishap, Response};

pub const NODES: usize = 2;
pub const PARTITIONS: usize = 2;
pub const TOPICS: [&str; 2] = ["orders", "events"];

pub struct Cluster {
    pub now: Time,
    pub topics: [Topic; TOPICS.len()],
    /// Every record ever appended, in that order.
    pub entries: Vec<Entry>,
    pub transactionals: Vec<Transactional>,
    /// Clients that may not write a topic.
    pub denied: Vec<(usize, usize)>,
    /// How long a leader remembers an idle producer.
    pub producer_expiry: Duration,
    /// Records acknowledged without being written: the batch's numbering, and the record's `send`.
    pub swallowed: Vec<(Numbering, usize)>,
    /// When a leader that had forgotten the producer, or was offered a first sequence other than 0,
    /// took a batch on trust. With the batch's first record.
    pub unchecked: Vec<(Time, Record)>,
    /// When a batch that came next was turned down for a lower sequence, its first `send`, and how far
    /// ahead of it that sequence is if it has wrapped.
    pub locked_out: Vec<(Time, usize, usize)>,
    producers_issued: i64,
}

#[derive(Default)]
pub struct Topic {
    /// How often it has been deleted and created again.
    pub incarnation: usize,
    /// If so, it takes no record without a key.
    pub compacted: bool,
    /// Stands for `max.message.bytes`.
    pub batch_records_max: Option<usize>,
    pub partitions: [Partition; PARTITIONS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub topic: usize,
    pub partition: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub record: Record,
    pub place: Place,
    pub incarnation: usize,
    pub offset: i64,
    pub producer_id: i64,
    pub epoch: i16,
    pub transactional: bool,
    pub appended_at: Time,
    pub replicated: bool,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// In a transaction that has not ended.
    Open,
    Visible,
    Aborted(Time),
    Truncated,
}

impl Cluster {
    pub fn new(now: Time) -> Self {
        Self {
            now,
            topics: Default::default(),
            entries: Vec::new(),
            transactionals: Vec::new(),
            denied: Vec::new(),
            producer_expiry: Duration::from_secs(24 * 3600),
            swallowed: Vec::new(),
            unchecked: Vec::new(),
            locked_out: Vec::new(),
            producers_issued: 0,
        }
    }

    pub fn topic_id(&self, topic: usize) -> uuid::Uuid {
        uuid::Uuid::from_u64_pair(topic as u64 + 1, self.topics[topic].incarnation as u64)
    }

    pub fn partition(&mut self, place: Place) -> &mut Partition {
        &mut self.topics[place.topic].partitions[place.partition]
    }

    pub fn create_again(&mut self, topic: usize) {
        self.topics[topic].incarnation += 1;
        self.topics[topic].partitions = Default::default();
    }

    /// The new leader lacks up to `lost` of the batches that were not replicated.
    pub fn move_leader(&mut self, place: Place, lost: usize) {
        let partition = self.partition(place);
        partition.leader = (partition.leader + 1) % NODES;
        partition.openings.clear();
        let kept = partition.batches.len().saturating_sub(lost).max(partition.replicated);
        for stored in partition.batches.split_off(kept) {
            self.entries[stored.entries].iter_mut().for_each(|entry| entry.fate = Fate::Truncated);
        }
    }

    /// As if the producer had written so many more records before these.
    pub fn skip_sequences(&mut self, place: Place, producer_id: i64, count: usize) {
        let Partition { batches, openings, .. } = self.partition(place);
        for numbering in batches.iter_mut().map(|stored| &mut stored.numbering).chain(openings) {
            if numbering.producer_id == producer_id {
                numbering.sequence = sequence_after(numbering.sequence, count);
            }
        }
    }

    pub fn append(&mut self, place: Place, numbering: Numbering, records: &[Record], fate: Fate) -> i64 {
        let (first, offset) = (self.entries.len(), self.partition(place).end_offset());
        self.entries.extend((offset..).zip(records).map(|(offset, &record)| Entry {
            record,
            place,
            incarnation: self.topics[place.topic].incarnation,
            offset,
            producer_id: numbering.producer_id,
            epoch: numbering.epoch,
            transactional: fate == Fate::Open,
            appended_at: self.now,
            replicated: false,
            fate,
        }));
        let (entries, is_commit) = (first..self.entries.len(), records.is_empty() && fate == Fate::Visible);
        let stored = Stored { numbering, offset, entries, at: self.now, is_commit, expired: false };
        self.partition(place).batches.push(stored);
        self.partition(place).openings.retain(|opening| opening.producer_id != numbering.producer_id);
        offset
    }

    /// Followers are as slow as they can be: they catch up only when something waits for them.
    pub fn replicate(&mut self, place: Place, through_offset: i64) {
        let partition = &mut self.topics[place.topic].partitions[place.partition];
        while let Some(stored) =
            partition.batches.get(partition.replicated).filter(|stored| stored.offset <= through_offset)
        {
            self.entries[stored.entries.clone()].iter_mut().for_each(|entry| entry.replicated = true);
            partition.replicated += 1;
        }
    }

    pub fn write_marker(&mut self, place: Place, (producer_id, epoch): Producer, commit: bool) {
        let fate = if commit { Fate::Visible } else { Fate::Aborted(self.now) };
        for entry in &mut self.entries {
            if entry.fate == Fate::Open && entry.producer_id == producer_id && entry.place == place {
                entry.fate = fate;
            }
        }
        let offset = self.append(place, Numbering { producer_id, epoch, sequence: -1 }, &[], fate);
        self.replicate(place, offset);
    }
}
