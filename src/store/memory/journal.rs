//! Every change to the store, in order, written in groups.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::dedup::StoreError;
use crate::rules::Fingerprint;
use crate::store::format::directory::Change;
use crate::store::format::frames;

/// A buffer that a burst has grown beyond this is not kept.
const BUFFER_BYTES_KEPT: usize = 1 << 20;

/// Where a journal's bytes go.
pub trait Sink: Send {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;

    /// Makes sure that what has been written will not be taken for the whole story.
    fn give_up(&mut self) -> io::Result<()>;
}

#[derive(Default)]
pub struct Journal {
    pending: Mutex<Vec<u8>>,
    writer: Mutex<Writer>,
    /// Both count bytes, so that a flush with nothing to do takes no lock.
    appended: AtomicU64,
    flushed: AtomicU64,
    saving: AtomicBool,
}

#[derive(Default)]
struct Writer {
    sink: Option<Box<dyn Sink>>,
    spare: Vec<u8>,
    failure: Option<StoreError>,
    /// Writing has failed, and the sink has yet to give up.
    must_give_up: bool,
}

impl Journal {
    pub fn append(&self, change: &Change<'_>, fingerprints: &[Fingerprint]) {
        let mut pending = self.pending.lock();
        let before = pending.len();
        frames::append(&mut pending, change, fingerprints);
        self.appended.fetch_add((pending.len() - before) as u64, Ordering::Release);
    }

    /// Succeeds once every change so far is either with the kernel, or known to a later start as
    /// missing.
    pub fn flush(&self) -> Result<(), StoreError> {
        let wanted = self.appended.load(Ordering::Acquire);
        if self.flushed.load(Ordering::Acquire) >= wanted {
            return Ok(());
        }
        let mut writer = self.writer.lock();
        if self.flushed.load(Ordering::Acquire) >= wanted {
            return Ok(());
        }
        self.drain(&mut writer)
    }

    fn drain(&self, writer: &mut Writer) -> Result<(), StoreError> {
        let mut group = std::mem::take(&mut writer.spare);
        let upto = {
            let mut pending = self.pending.lock();
            std::mem::swap(&mut *pending, &mut group);
            self.appended.load(Ordering::Acquire)
        };
        if let (Some(sink), None) = (&mut writer.sink, &writer.failure)
            && let Err(error) = sink.write(&group)
        {
            self.record_failure(writer, &error);
        }
        group.clear();
        group.shrink_to(BUFFER_BYTES_KEPT);
        writer.spare = group;
        if let Some(sink) = writer.sink.as_mut().filter(|_| writer.must_give_up) {
            sink.give_up().map_err(|error| {
                StoreError(
                    format!("the state directory can be neither written nor marked as behind: {error}")
                        .into(),
                )
            })?;
            writer.must_give_up = false;
        }
        self.flushed.store(upto, Ordering::Release);
        Ok(())
    }

    /// Stops saving, because something that the journal depends on could not be written.
    pub fn fail(&self, error: &io::Error) -> Result<(), StoreError> {
        let mut writer = self.writer.lock();
        self.record_failure(&mut writer, error);
        self.drain(&mut writer)
    }

    fn record_failure(&self, writer: &mut Writer, error: &io::Error) {
        if self.saving.swap(false, Ordering::AcqRel) {
            tracing::error!(%error, "cannot save state: idempotent batches are refused until that works again");
        }
        writer.failure = Some(StoreError(format!("cannot save state: {error}").into()));
        writer.must_give_up = true;
    }

    /// Sends all later changes to `sink`. Earlier ones go to the old sink.
    pub fn switch_to(&self, sink: Box<dyn Sink>) -> Result<(), StoreError> {
        let mut writer = self.writer.lock();
        self.drain(&mut writer)?;
        writer.sink = Some(sink);
        writer.failure = None;
        Ok(())
    }

    /// Runs `declare` and goes back to saving, unless a write has failed since `switch_to`.
    pub fn resume(&self, declare: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut writer = self.writer.lock();
        self.drain(&mut writer).map_err(io::Error::other)?;
        if let Some(failure) = &writer.failure {
            return Err(io::Error::other(failure.clone()));
        }
        declare()?;
        self.saving.store(true, Ordering::Release);
        Ok(())
    }

    pub fn is_saving(&self) -> bool {
        self.saving.load(Ordering::Acquire)
    }

    pub fn failure(&self) -> Option<StoreError> {
        self.writer.lock().failure.clone()
    }

    pub fn bytes_appended(&self) -> u64 {
        self.appended.load(Ordering::Relaxed)
    }
}
