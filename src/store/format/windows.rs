//! Rules, windows, claims and floors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{layouts, stored_as};
use crate::dedup::floor::{Mark, Place};
use crate::dedup::trail::{Following, OwnWrites, Track, Trail};
use crate::dedup::{
    Backfill, Claim, ClaimState, Ends, Forgotten, ForgottenIds, InTransaction, Position, RuleHistory,
    Settlement, Time, Window, WindowId,
};
use crate::rules::value::{Document, SchemaFile};
use crate::rules::{Action, Fingerprint, Identity, Match, Offsets, Pattern, Rule, Rules, Scope, WindowFrom};

// The same in formats 1 and 2.
stored_as! {
    Time: u64 = |time| time.0, Time;
    WindowId: u128 = |id| id.0, WindowId;
    Fingerprint: [u8; 12] = |fingerprint| *fingerprint.as_bytes(), Fingerprint::from_bytes;
    Identity: Text<Identity> = |identity| Text(identity.clone()), |text| text.0;
    Pattern: Text<Pattern> = |pattern| Text(pattern.clone()), |text| text.0;
}

layouts! {
    enum WindowFrom { Written, Seen }
    enum Scope { Topic, Partition }
    enum Action { Drop, Tag, Observe }
    struct Position { offset: i64, at: Time }
    struct Forgotten { at: Time, ends: Option<Ends> }
    struct Ends { topic_id: [u8; 16], offsets: BTreeMap<i32, i64> }
    struct Claim {
        id: u64,
        window: WindowId,
        partition: i32,
        owner: Option<(i64, i16)>,
        transaction: InTransaction,
        made_at: Time,
        state: ClaimState,
        expires_at: Time,
    }
    enum ClaimState { InFlight, InDoubt, Joined }
}

// Format 2.
stored_as! {
    ForgottenIds: Arc<BTreeMap<Fingerprint, Time>> = |ids| ids.0.clone(), ForgottenIds;
    Rules: Vec<Rule> = |rules| rules.iter().map(|rule| Rule::clone(rule)).collect(), Rules::new;
    SchemaFile: (Vec<Document>, Option<String>) =
        |file| (file.parts().0.to_vec(), file.parts().1.map(str::to_owned)),
        |(documents, message)| SchemaFile::new(documents, message);
}

layouts! {
    struct Rule {
        topics: Vec<Pattern>,
        identity: Identity,
        matching: Match,
        window: Duration,
        window_from: WindowFrom,
        scope: Scope,
        action: Action,
        offsets: Offsets,
        schema: Option<SchemaFile>,
        memory_bytes: Option<u64>,
    }
    struct Document { name: String, text: String }
    enum Match { Any, Latest }
    enum Offsets { Exact, Aligned }
    struct RuleHistory {
        current: Rules,
        revision: u64,
        earlier: Vec<Rules>,
        retired: Vec<Rule>,
        #[serde(skip)]
        doubted: bool,
    }
    struct Window {
        id: WindowId,
        topic: Arc<str>,
        topic_id: [u8; 16],
        rule: Rule,
        revision: u64,
        valid_from: Time,
        floor: Time,
        backfill: Option<Backfill>,
        positions: BTreeMap<i32, Position>,
        forgotten: Option<Forgotten>,
        forgotten_ids: ForgottenIds,
        is_behind: bool,
    }
    struct Trail { tracks: BTreeMap<i32, Track> }
    struct Track { runs: Vec<Range<i64>>, gaps_after: Option<Time>, read_to: i64, epoch_end: Option<(i32, i64)> }
    struct OwnWrites {
        records: u64,
        unplaced: BTreeMap<i32, u64>,
        transactions: BTreeMap<(i32, i64, u64), Range<i64>>,
    }
    struct Following { read_at: Time, bypass_share: f64 }
    struct Backfill { cold: bool, missed_until: Option<Time>, suspect: bool, opened_at: Time }
    enum Settlement {
        Remember { replicated: bool, end_offset: Option<i64> },
        Join { expires_at: Time, end_offset: Option<i64> },
        Doubt { expires_at: Time },
        Release,
        Unplaced,
        Found { date: Time },
    }
}

/// A value as users write it.
struct Text<T>(T);

impl<T: std::fmt::Display> serde::Serialize for Text<T> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.0.to_string())
    }
}

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> serde::Deserialize<'de> for Text<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}

/// A mark in memory, on disk and in Valkey, where a script reads it too. Numbers are big-endian.
///
/// | Bytes | Field |
/// |---|---|
/// | 4 | The partition, or -1 if the write had no acknowledgement, or -2 if there is no place |
/// | 8, 6 | The place's offset and date |
/// | 12 | The identity, or zeros |
/// | 6, 6 | `unplaced_until` and `date` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PackedMark([[u8; 21]; 2]);

const NO_PARTITION: i32 = -1;
const NO_PLACE: i32 = -2;

/// Six bytes of milliseconds last for 8,900 years, and fit a script's numbers.
pub fn date_bytes(date: Time) -> [u8; 6] {
    let [_, _, bytes @ ..] = date.0.min((1 << 48) - 1).to_be_bytes();
    bytes
}

pub fn date_from([a, b, c, d, e, f]: [u8; 6]) -> Time {
    Time(u64::from_be_bytes([0, 0, a, b, c, d, e, f]))
}

impl PackedMark {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_flattened()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([first, second], []) = bytes.as_chunks() else { return None };
        Some(Self([*first, *second]))
    }

    pub fn bytes(&self) -> [u8; 42] {
        self.field(0)
    }

    /// From the start of `bytes`.
    pub fn read(bytes: &[u8]) -> Self {
        Self::from_bytes(&bytes[..42]).expect("42 bytes")
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.as_bytes()[at + index])
    }

    pub fn date(&self) -> Time {
        date_from(self.field(36))
    }
}

impl From<Mark> for PackedMark {
    #[inline]
    fn from(mark: Mark) -> Self {
        let partition = mark.place.map_or(NO_PLACE, |place| place.partition.unwrap_or(NO_PARTITION));
        let (offset, date) = mark.place.map_or((0, Time(0)), |place| (place.offset, place.date));
        let mut packed = Self([[0; 21]; 2]);
        let bytes = packed.0.as_flattened_mut();
        bytes[..4].copy_from_slice(&partition.to_be_bytes());
        bytes[4..12].copy_from_slice(&offset.to_be_bytes());
        bytes[12..18].copy_from_slice(&date_bytes(date));
        bytes[18..30].copy_from_slice(mark.identity.unwrap_or(Fingerprint::from_bits(0)).as_bytes());
        bytes[30..36].copy_from_slice(&date_bytes(mark.unplaced_until));
        bytes[36..].copy_from_slice(&date_bytes(mark.date));
        packed
    }
}

impl From<PackedMark> for Mark {
    #[inline]
    fn from(packed: PackedMark) -> Self {
        let partition = i32::from_be_bytes(packed.field(0));
        let place = Place {
            partition: (partition >= 0).then_some(partition),
            offset: i64::from_be_bytes(packed.field(4)),
            date: date_from(packed.field(12)),
        };
        Self {
            place: (partition != NO_PLACE).then_some(place),
            identity: Some(Fingerprint::from_bytes(packed.field(18))).filter(|identity| identity.bits() != 0),
            unplaced_until: date_from(packed.field(30)),
            date: packed.date(),
        }
    }
}
