//! The flags of `scan`, and what they come to.

use std::ops::Bound;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;

use crate::cli::settings::{self, ConfigFlag, SchemaFlags, SettingsError, UpstreamFlags, apply, values};
use crate::cluster::{RegistrySettings, Upstream};
use crate::rules::Rules;

const EXAMPLES: &str = "\
Examples:
  kdedup scan --upstream localhost:9092 --topic orders --suggest
  kdedup scan --upstream localhost:9092 --topic orders
  kdedup scan --upstream localhost:9092 --topic 'payments.*' --identity header:event-id --since 7d
  kdedup scan --upstream localhost:9092 --topic prices --identity value --match latest
  kdedup scan --config kdedup.toml --since 1h --fail-on-duplicates";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    upstream: UpstreamFlags,
    /// A topic or * pattern to scan; repeatable. Replaces the file's rules
    #[arg(long, env = "KDEDUP_TOPIC", value_name = "PATTERN")]
    topic: Vec<String>,
    /// What makes two records the same: key, value, header:NAME, json:/pointer, json-except:/a,/b;
    /// for Avro and Protobuf too, field:/pointer, field-except:/a,/b; or several joined by + [default: key]
    #[arg(long, env = "KDEDUP_IDENTITY")]
    identity: Option<String>,
    /// Which twins count. any: one anywhere in the window. latest: only the last record of the same key,
    /// which keeps compacted topics and changelogs right [default: any]
    #[arg(long = "match", env = "KDEDUP_MATCH", value_name = "TWINS")]
    matching: Option<String>,
    /// Where a record's twin may be: topic or partition [default: topic]
    #[arg(long, env = "KDEDUP_SCOPE")]
    scope: Option<String>,
    /// Propose identities from the latest records, and print a rule to paste
    #[arg(long, conflicts_with = "fail_on_duplicates")]
    suggest: bool,
    /// How many records --suggest reads of each topic [default: 100000]
    #[arg(long, value_name = "COUNT", requires = "suggest", value_parser = values::count)]
    sample: Option<usize>,
    /// Only records with this timestamp or a later one: an age such as 24h, a date, or an RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<i64>,
    /// Only records with an earlier timestamp
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<i64>,
    /// The limit for identities. Beyond it a sample of them is followed, and the result is partial
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::memory)]
    memory: usize,
    /// Print the places and the identity of the first duplicates. An identity is record contents
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=1000))]
    show: u16,
    /// Exit with status 1 if there are duplicates, or if the result is partial
    #[arg(long)]
    pub fail_on_duplicates: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    schemas: SchemaFlags,
}

pub struct Plan {
    pub upstream: Upstream,
    pub rules: Rules,
    /// Milliseconds of Unix time.
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub memory_bytes: usize,
    pub samples: usize,
    pub registry: Option<RegistrySettings>,
    /// With `--suggest`, how many records to read.
    pub suggest_from: Option<usize>,
}

impl Plan {
    pub fn times(&self) -> (Bound<i64>, Bound<i64>) {
        (
            self.since.map_or(Bound::Unbounded, Bound::Included),
            self.until.map_or(Bound::Unbounded, Bound::Excluded),
        )
    }
}

impl Arguments {
    pub fn plan(&self) -> Result<Plan, SettingsError> {
        let mut sources = self.config.sources()?;
        self.upstream.apply(&mut sources);
        self.schemas.apply(&mut sources);
        let topics = (!self.topic.is_empty()).then(|| self.topic.join(","));
        for (flag, name, value) in [
            ("topic", "topics", &topics),
            ("identity", "identity", &self.identity),
            ("match", "match", &self.matching),
            ("scope", "scope", &self.scope),
        ] {
            apply(&mut sources, flag, &format!("{}.{name}", settings::rules::FLAGS), value);
        }
        let upstream = settings::network::upstream(&mut sources);
        let rules = settings::rules::read(&mut sources, &mut Vec::new());
        let registry = settings::schemas::registry(&mut sources);
        let upstream = sources.finish(upstream)?;
        if rules.is_empty() {
            return Err(SettingsError::new(
                "name a topic with --topic, or give a --config file that has rules",
            ));
        }
        if self.since.zip(self.until).is_some_and(|(since, until)| since >= until) {
            return Err(SettingsError::new("--since must be earlier than --until"));
        }
        let Self { since, until, memory: memory_bytes, show, .. } = *self;
        let suggest_from = self.suggest.then(|| self.sample.unwrap_or(100_000));
        Ok(Plan { upstream, rules, since, until, memory_bytes, samples: show.into(), registry, suggest_from })
    }
}

fn moment(text: &str) -> Result<i64, String> {
    let text = text.trim();
    let is_date = text.split_once('-').is_some_and(|(year, _)| year.len() == 4);
    let since_epoch = if is_date {
        date(text).ok_or(format!("{text:?} is not a time such as 2026-03-01 or 2026-03-01T12:00:00+01:00"))?
    } else {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(values::duration(text)?)
    };
    i64::try_from(since_epoch.as_millis()).map_err(|error| error.to_string())
}

/// UTC unless the text ends in an offset.
fn date(text: &str) -> Option<Duration> {
    let (day, time) = text.split_once(['T', ' ']).unwrap_or((text, "00:00:00"));
    let (time, zone) = time.split_at(time.find(['+', '-', 'Z']).unwrap_or(time.len()));
    let seconds = if time.len() == "00:00".len() { ":00" } else { "" };
    let local = humantime::parse_rfc3339_weak(&format!("{day}T{time}{seconds}")).ok()?;
    let local = local.duration_since(UNIX_EPOCH).ok()?;
    if matches!(zone, "" | "Z") {
        return Some(local);
    }
    let (hours, minutes) = zone[1..].split_once(':')?;
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let offset = Duration::from_secs(u64::from(hours) * 3600 + u64::from(minutes) * 60);
    match &zone[..1] {
        "+" => local.checked_sub(offset),
        "-" => local.checked_add(offset),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in [
            "2026-03-01",
            "2026-03-01T00:00:00Z",
            "2026-03-01 00:00",
            "2026-03-01T05:30:00.000+05:30",
            "2026-02-28T16:00:00-08:00",
        ] {
            assert_eq!(moment(text), Ok(1_772_323_200_000), "{text}");
        }
        assert_eq!(moment("1000y"), Ok(0));
        assert!(moment("2h").unwrap() < moment("1h").unwrap());
        for text in ["2026-02-30", "2026-03-01T00:00:00+é", "2026-03-01T00:00:00Z1:1", "3600", "-1h", ""] {
            assert!(moment(text).is_err(), "{text}");
        }
    }
}
