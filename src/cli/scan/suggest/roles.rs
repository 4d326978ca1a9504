//! What a column is for, as far as its name and the look of its values tell.

use crate::cli::fields::Column;

const DAY_MS: i64 = 86_400_000;
/// From 2001 to 2100.
const LIKELY_TIMES_MS: std::ops::Range<i64> = 1_000_000_000_000..4_100_000_000_000;
const EVENT_IDS: &str = "eventid eventuuid eventguid messageid messageuuid msgid ceid idempotencykey idempotencyid \
                         dedupid dedupkey deduplicationid deduplicationkey";
const ENTITIES: &str = "user customer client member account tenant device host sensor session product sku";
const ENVELOPES: &str = "meta metadata header headers envelope";
const OF_ONE_TRY: &str =
    "trace traceparent tracestate traceid span spanid b3 baggage attempt attempts retry retries nonce";

/// Of a value that may be made anew when its event is sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    Time,
    Uuid,
}

/// A column's name as lower-case words: `/meta/eventId` is `event`, `id`.
pub struct Name {
    words: Vec<String>,
    /// It belongs to the event, and not to something that the event describes.
    is_outermost: bool,
    is_header: bool,
}

impl Name {
    pub fn of(column: &Column) -> Self {
        let (outer, last) = match column {
            Column::Header(name) => ("", name.as_str()),
            Column::Field(pointer) => pointer.rsplit_once('/').unwrap_or_default(),
            _ => ("", ""),
        };
        let (mut spaced, mut was_lower) = (String::new(), false);
        for character in last.chars() {
            spaced.extend((was_lower && character.is_uppercase()).then_some(' '));
            spaced.extend(character.to_lowercase());
            was_lower = character.is_lowercase();
        }
        let words = spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let is_header = matches!(column, Column::Header(_));
        Self {
            words: words.map(str::to_owned).skip_while(|word| is_header && word == "x").collect(),
            is_outermost: outer.is_empty() || is_among(outer.trim_start_matches(['/', '_']), ENVELOPES),
            is_header,
        }
    }

    pub fn is_event_id(&self) -> bool {
        self.is_outermost && (is_among(&self.words.concat(), EVENT_IDS) || (self.is_header && self.is("id")))
    }

    /// Of an event or of an entity. A transaction's is shared by all its rows.
    pub fn is_id(&self) -> bool {
        self.is_event_id() || (self.ends_in("id uuid guid key number no ref reference") && !self.has("tx"))
    }

    /// Of something that has many events, however few the sample shows.
    pub fn is_of_an_entity(&self) -> bool {
        self.has(ENTITIES) && (self.is_id() || self.words.len() == 1)
    }

    /// Of one key's events.
    pub fn is_counter(&self) -> bool {
        self.ends_in("version revision sequence seq offset")
    }

    pub fn is(&self, word: &str) -> bool {
        self.words == [word]
    }

    /// Tracing, counts of attempts, and the like of Debezium's `__debezium.context.runId`.
    pub fn is_of_one_try(&self) -> bool {
        self.has(OF_ONE_TRY) || (self.has("request correlation run") && self.is_header)
    }

    pub fn look(&self, cell: &[u8], timestamp_ms: i64) -> Option<Look> {
        let text = str::from_utf8(cell).ok()?.trim_matches('"');
        if uuid::Uuid::try_parse(text).is_ok() && text.contains('-') {
            return Some(Look::Uuid);
        }
        let is_typed = [r"\/timestamp-", r"\/local-timestamp-", r#"{"\/":"google.protobuf.Timestamp"#];
        let is_written_out = matches!(
            text.as_bytes(),
            [b'1' | b'2', _, _, _, b'-', _, _, b'-', _, _, b'T' | b' ', _, _, b':', ..]
        );
        // A long id can pass for a count of nanoseconds, so a number needs a name, or to be the record's time.
        let whole = text.split('.').next().and_then(|digits| digits.parse::<i64>().ok()).unwrap_or(0);
        let is_epoch =
            [whole.saturating_mul(1000), whole, whole / 1000, whole / 1_000_000].iter().any(|ms| {
                let is_the_records = !self.is_id() && ms.abs_diff(timestamp_ms) < DAY_MS as u64;
                LIKELY_TIMES_MS.contains(ms) && (is_the_records || self.has("time ts timestamp sent date"))
            });
        let is_named = self.ends_in("at ts timestamp") || self.is("time");
        (is_named || is_epoch || is_written_out || is_typed.iter().any(|start| text.starts_with(start)))
            .then_some(Look::Time)
    }

    fn ends_in(&self, words: &str) -> bool {
        self.words.last().is_some_and(|word| is_among(word, words))
    }

    fn has(&self, words: &str) -> bool {
        self.words.iter().any(|word| is_among(word, words))
    }
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}
