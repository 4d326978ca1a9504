//! Copies and damages state directories.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

pub fn copy_of(dir: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in files(dir, "") {
        fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
    }
    copy
}

pub fn files(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let named =
        |path: &PathBuf| path.is_file() && path.file_name().unwrap().to_str().unwrap().starts_with(prefix);
    let mut files: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(named).collect();
    files.sort();
    files
}

pub fn set_aside(dir: &Path) -> Vec<Vec<u8>> {
    let folders = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    folders.flat_map(|folder| files(&folder, "")).map(|file| fs::read(file).unwrap()).collect()
}

/// Changes the last file of a kind, and returns its new contents.
pub fn damage(dir: &TempDir, prefix: &str, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let file = files(dir.path(), prefix).pop().unwrap();
    let mut contents = fs::read(&file).unwrap();
    change(&mut contents);
    fs::write(file, &contents).unwrap();
    contents
}

/// Makes the directory look as if it had been left in another boot.
pub fn reboot(dir: &TempDir) {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    damage(dir, "catalog", |file| {
        let at = file.windows(36).position(|part| part == boot_id.trim().as_bytes()).unwrap();
        file[at..at + 36].fill(b'0');
        let crc = crc_fast::crc32_iscsi(&file[24..]);
        file[20..24].copy_from_slice(&crc.to_le_bytes());
    });
}
