//! The files that settings were read from, so that a change to one can be noticed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// With the inode, as Kubernetes replaces a mounted file by moving a link.
type Stamp = Option<(u64, u64, SystemTime)>;

#[derive(Clone, Debug, Default)]
pub struct Files(BTreeMap<PathBuf, Stamp>);

impl Files {
    /// Comes before the file is read.
    pub fn add(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).or_insert_with(|| stamp(path));
    }

    /// Since the last call, or since they were added.
    pub fn have_changed(&mut self) -> bool {
        let stamps = self.0.keys().map(|path| (path.clone(), stamp(path))).collect();
        std::mem::replace(&mut self.0, stamps) != self.0
    }
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.ino(), metadata.len(), metadata.modified().ok()?))
}
