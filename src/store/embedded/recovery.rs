//! Reads the state directory at start, and judges how far to believe it.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use super::directory::{ARCHIVE, CATALOG, Directory, FLUSHED, JOURNAL, SLICE};
use super::flushed::Flushed;
use crate::dedup::Time;
use crate::store::format::directory::{Boot, Catalog};
use crate::store::format::frames::{self, Damage};
use crate::store::memory::Memory;
use crate::store::memory::replay::{Replayed, Verdict};
use crate::store::{Clock, OpenError};

/// Two readings of the clock may disagree by this much without its having been set.
const CLOCK_SLACK: Duration = Duration::from_secs(1);
/// Every page size is a multiple of this.
const PAGE_BYTES: usize = 4096;
const DISTRUST: &str = "running producers go on under new ids, and open transactions must abort";

/// The directory's catalog, or `None` if it starts empty.
pub fn read_catalog(directory: &Directory, now: Time) -> Result<Option<Catalog>, OpenError> {
    let path = directory.path(CATALOG);
    let failed = |source| OpenError::Directory { path: path.clone(), source };
    let problem = match fs::read(&path).map(|file| Catalog::parse(&file)) {
        Ok(Ok(catalog)) => return Ok(Some(catalog)),
        Ok(Err(damage @ Damage::Format(_))) => return Err(OpenError::Format { path, damage }),
        Ok(Err(damage)) => damage.to_string(),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
        Err(_) if directory.numbers(JOURNAL).map_err(failed)?.is_empty() => return Ok(None),
        Err(_) => "it is missing".to_owned(),
    };
    let folder = set_everything_aside(directory, now).map_err(failed)?;
    tracing::error!(?path, ?folder, "the catalog is damaged ({problem}): all state is set aside; {DISTRUST}");
    Ok(None)
}

pub fn set_everything_aside(directory: &Directory, now: Time) -> io::Result<PathBuf> {
    let files = [
        directory.all_of(JOURNAL)?,
        directory.all_of(ARCHIVE)?,
        directory.all_of(SLICE)?,
        vec![directory.path(CATALOG)],
    ];
    directory.set_aside(&files.concat(), now)
}

/// Replays the journal into `memory`, and leaves in it only what can be believed.
pub fn replay(
    directory: &Directory,
    catalog: &Catalog,
    memory: &Memory,
    clock: &Clock,
) -> Result<Replayed, OpenError> {
    let failed = |source| OpenError::Directory { path: directory.path(""), source };
    let mut replayed = Replayed { latest: catalog.run.started_at, ..Replayed::default() };
    let boot = Boot::current();
    let boots = boot.as_ref().zip(catalog.run.boot.as_ref()).filter(|(now, then)| now.id == then.id);
    let may_lack_ends = !directory.is_whole() || (boots.is_none() && catalog.run.stopped.is_none());
    let damage = replay_files(directory, catalog, may_lack_ends, memory, &mut replayed)?;
    let whole = if let Some((path, damage)) = damage {
        let folder =
            directory.set_aside(&directory.all_of(JOURNAL).map_err(failed)?, clock.now()).map_err(failed)?;
        tracing::error!(?path, ?folder, "the journal is damaged ({damage}) and is set aside; {DISTRUST}");
        false
    } else if !directory.is_whole() {
        tracing::warn!("the last run could not save all of its state; {DISTRUST}");
        false
    } else if boots.is_none() && catalog.run.stopped.is_none() {
        tracing::warn!(
            "the machine restarted without a clean stop, so the journal may lack its end; {DISTRUST}"
        );
        false
    } else {
        true
    };
    let by_uptime =
        boots.map(|(now, then)| Duration::from_millis(now.uptime_ms.saturating_sub(then.uptime_ms)));
    let earliest_now = replayed.latest.max(catalog.run.started_at + by_uptime.unwrap_or_default());
    let set_back = earliest_now.since(clock.now());
    let dates_hold = set_back <= CLOCK_SLACK;
    if !dates_hold {
        tracing::warn!(
            ?set_back,
            "the clock has been set back, so saved identities have no known age: windows start empty"
        );
        replayed.segments.clear();
    } else if !set_back.is_zero() {
        clock.set(earliest_now);
    }
    memory.recover(Verdict { whole, dates_hold }, replayed.lacks_archive(), clock.now());
    Ok(replayed)
}

/// Stops at the first damage, and returns it.
fn replay_files(
    directory: &Directory,
    catalog: &Catalog,
    may_lack_ends: bool,
    memory: &Memory,
    replayed: &mut Replayed,
) -> Result<Option<(PathBuf, String)>, OpenError> {
    let numbers = directory
        .numbers(JOURNAL)
        .map_err(|source| OpenError::Directory { path: directory.path(""), source })?;
    let mut end = None;
    for number in numbers {
        let path = directory.numbered(JOURNAL, number);
        // Its positions would hide what the file before it has lost from the log reader.
        if end.is_some() && may_lack_ends {
            return Ok(Some((path, "the file before it may lack its end".to_owned())));
        }
        if end.is_some_and(|(previous, _)| previous + 1 != number) {
            return Ok(Some((path, "the file before it is missing".to_owned())));
        }
        let file = fs::read(&path).map_err(|source| OpenError::Directory { path: path.clone(), source })?;
        let replay = memory.replay(&file, replayed);
        let intact = match replay {
            Ok(()) => file.len(),
            // No write was under way at a clean stop.
            Err(Damage::Torn(at)) if catalog.run.stopped.is_none_or(|(last, _)| last != number) => at,
            Err(damage @ Damage::Format(_)) => return Err(OpenError::Format { path, damage }),
            Err(damage) => return Ok(Some((path, damage.to_string()))),
        };
        let problem = match flushed_length(directory, catalog, number, &file) {
            Some(flushed) if (intact as u64) < flushed => Some(Damage::Torn(intact).to_string()),
            None if !may_lack_ends => Some("the record of its length is missing".to_owned()),
            _ if replayed.complete == 0 => Some("its snapshot is incomplete".to_owned()),
            _ => None,
        };
        if let Some(problem) = problem {
            return Ok(Some((path, problem)));
        }
        end = Some((number, file.len() as u64));
    }
    let was_written =
        |number| Flushed::read(&directory.numbered(FLUSHED, number)).is_some_and(|length| length > 0);
    Ok(match (end, catalog.run.stopped) {
        (None, _) => Some((directory.path(JOURNAL), "it is missing".to_owned())),
        (Some((last, _)), _) if was_written(last + 1) => {
            Some((directory.numbered(JOURNAL, last + 1), "it is missing".to_owned()))
        }
        (Some(end), Some(stopped)) if end < stopped => {
            Some((directory.numbered(JOURNAL, stopped.0), "it is shorter than at the last stop".to_owned()))
        }
        _ => None,
    })
}

/// How much of a journal file must be intact. What follows that is a write that never returned.
fn flushed_length(directory: &Directory, catalog: &Catalog, number: u64, file: &[u8]) -> Option<u64> {
    let at_stop = catalog.run.stopped.filter(|&(last, _)| last == number).map(|(_, length)| length);
    at_stop.or_else(|| Flushed::read(&directory.numbered(FLUSHED, number))).or_else(|| {
        // Format 1 recorded no length. All that is known there is that a kill stops a write between
        // two pages, or before the header.
        let is_format_1 = file.is_empty() || frames::format_of(file) == Ok(1);
        is_format_1.then_some(if file.len().is_multiple_of(PAGE_BYTES) { 0 } else { file.len() as u64 })
    })
}
