//! Appends lines to a file from a thread of its own, through a bounded queue.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Counter;

/// Enough for a replay's whole records while the writer waits for a core. Only taken when behind.
const QUEUED_BYTES_MAX: usize = 32 << 20;

/// Counted over all files since the start.
#[derive(Debug, Default)]
pub struct AuditLines {
    pub written: Arc<Counter>,
    pub lost: Arc<Counter>,
}

/// Once dropped, its thread writes what is queued and ends.
#[derive(Debug)]
pub struct AuditFile(Arc<Channel>);

#[derive(Debug)]
struct Channel {
    queue: Mutex<Queue>,
    changed: Condvar,
    written: Arc<Counter>,
    lost: Arc<Counter>,
}

#[derive(Debug, Default)]
struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    is_closed: bool,
}

impl AuditFile {
    pub fn open(path: &Path, lines: &AuditLines) -> io::Result<Self> {
        // Read access shows how the file ends, and lets a named pipe open before it has a reader.
        let file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?;
        let is_torn = ends_inside_a_line(&file)?;
        Self::start(Writer { file, is_torn, is_failing: false }, lines)
    }

    fn start(writer: Writer<impl Write + Send + 'static>, lines: &AuditLines) -> io::Result<Self> {
        let channel = Arc::new(Channel {
            queue: Mutex::default(),
            changed: Condvar::new(),
            written: lines.written.clone(),
            lost: lines.lost.clone(),
        });
        let ours = Self(channel.clone());
        std::thread::Builder::new().name("audit".into()).spawn(move || writer.run(&channel))?;
        Ok(ours)
    }

    /// `line` must hold no line break.
    pub fn append(&self, line: &[u8]) {
        let mut queue = self.0.queue.lock();
        if queue.lines.len() >= QUEUED_BYTES_MAX {
            return self.0.lost.add(1);
        }
        queue.lines.extend_from_slice(line);
        queue.lines.push(b'\n');
        self.0.changed.notify_all();
    }

    pub fn flush(&self, patience: Duration) -> bool {
        let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        !self.0.changed.wait_while_for(&mut self.0.queue.lock(), is_busy, patience).timed_out()
    }
}

impl Drop for AuditFile {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

struct Writer<W> {
    file: W,
    /// The file ends in part of a line, which must not spoil the next one.
    is_torn: bool,
    is_failing: bool,
}

impl<W: Write> Writer<W> {
    fn run(mut self, channel: &Channel) {
        loop {
            let lines = {
                let mut queue = channel.queue.lock();
                queue.is_writing = false;
                channel.changed.notify_all();
                channel.changed.wait_while(&mut queue, |queue| queue.lines.is_empty() && !queue.is_closed);
                if queue.lines.is_empty() {
                    return;
                }
                queue.is_writing = true;
                std::mem::take(&mut queue.lines)
            };
            let mut rest = &lines[..];
            let result = self.write(&mut rest);
            channel.written.add(line_count(&lines) - line_count(rest));
            channel.lost.add(line_count(rest));
            match (&result, self.is_failing) {
                (Err(error), false) => {
                    tracing::error!(%error, "cannot write the audit file; its lines are being lost")
                }
                (Ok(()), true) => tracing::info!("the audit file can be written again"),
                _ => {}
            }
            self.is_failing = result.is_err();
        }
    }

    /// Leaves in `rest` what it could not write.
    fn write(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        if self.is_torn {
            self.file.write_all(b"\n")?;
            self.is_torn = false;
        }
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => (self.is_torn, *rest) = (rest[len - 1] != b'\n', &rest[len..]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn line_count(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

fn ends_inside_a_line(file: &File) -> io::Result<bool> {
    let mut last = [b'\n'];
    if let Some(position) = file.metadata()?.len().checked_sub(1) {
        file.read_at(&mut last, position)?;
    }
    Ok(last != [b'\n'])
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn counts(lines: &AuditLines) -> (u64, u64) {
        (lines.written.get(), lines.lost.get())
    }

    #[test]
    fn a_stalled_disk_blocks_nobody_and_every_line_is_written_or_counted() {
        let lines = AuditLines::default();
        let (mut reader, file) = io::pipe().unwrap();
        let audit = AuditFile::start(Writer { file, is_torn: false, is_failing: false }, &lines).unwrap();
        (0..80_000).for_each(|_| audit.append(&[b'x'; 1023]));
        assert!(!audit.flush(Duration::from_millis(1)));
        drop(audit);
        let mut read = Vec::new();
        reader.read_to_end(&mut read).unwrap();
        let (written, lost) = counts(&lines);
        assert!(lost > 0);
        assert_eq!((written, written + lost), (line_count(&read), 80_000));
    }

    #[test]
    fn a_full_disk_loses_lines_and_counts_them() {
        let lines = AuditLines::default();
        let file = io::Cursor::new([0; 10]);
        let audit = AuditFile::start(Writer { file, is_torn: false, is_failing: false }, &lines).unwrap();
        (0..5).for_each(|_| audit.append(b"abc"));
        assert!(audit.flush(PATIENCE));
        assert_eq!(counts(&lines), (2, 3));
    }

    #[test]
    fn a_torn_line_does_not_spoil_the_next() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "whole\nto").unwrap();
        let audit = AuditFile::open(file.path(), &AuditLines::default()).unwrap();
        audit.append(b"next");
        assert!(audit.flush(PATIENCE));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "whole\nto\nnext\n");
    }
}
