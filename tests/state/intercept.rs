//! Stands in for the C library's calls on files, so that a test can look at a directory between any two of
//! them, or make one fail or hang.
#![allow(unsafe_code, reason = "only a symbol of the same name takes the place of the C library's")]

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read,
    Write,
    Sync,
    Remove,
}

/// Gets the file's name before the call, and returns the `errno` with which that is to fail.
type Hook = dyn Fn(Call, &str) -> Option<c_int> + Send + Sync;

static HOOKS: RwLock<Vec<(PathBuf, Arc<Hook>)>> = RwLock::new(Vec::new());
thread_local!(static IS_IN_HOOK: Cell<bool> = const { Cell::new(false) });

/// The hook lasts as long as this.
pub struct Intercepting(PathBuf);

pub fn intercept(
    dir: &Path,
    hook: impl Fn(Call, &str) -> Option<c_int> + Send + Sync + 'static,
) -> Intercepting {
    HOOKS.write().push((dir.to_owned(), Arc::new(hook)));
    Intercepting(dir.to_owned())
}

impl Drop for Intercepting {
    fn drop(&mut self) {
        HOOKS.write().retain(|(dir, _)| *dir != self.0);
    }
}

fn through_hook(call: Call, path: impl FnOnce() -> PathBuf, real: impl FnOnce() -> i64) -> i64 {
    if HOOKS.read().is_empty() || IS_IN_HOOK.replace(true) {
        return real();
    }
    let path = path();
    let hook = HOOKS.read().iter().find(|(dir, _)| path.parent() == Some(dir)).map(|(_, hook)| hook.clone());
    let errno = hook.and_then(|hook| hook(call, path.file_name()?.to_str()?));
    IS_IN_HOOK.set(false);
    errno.map_or_else(real, |errno| {
        unsafe { *libc::__errno_location() = errno };
        -1
    })
}

fn path_of(file: c_int) -> PathBuf {
    std::fs::read_link(format!("/proc/self/fd/{file}")).unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, bytes: *const libc::c_void, count: usize) -> isize {
    let real = || unsafe { libc::syscall(libc::SYS_write, file, bytes, count) };
    through_hook(Call::Write, || path_of(file), real) as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(file: c_int, out: *mut libc::c_void, count: usize, at: i64) -> isize {
    let real = || unsafe { libc::syscall(libc::SYS_pread64, file, out, count, at) };
    through_hook(Call::Read, || path_of(file), real) as isize
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    through_hook(Call::Sync, || path_of(file), || unsafe { libc::syscall(libc::SYS_fdatasync, file) })
        as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unlink(name: *const c_char) -> c_int {
    let path = || OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into();
    through_hook(Call::Remove, path, || unsafe { libc::syscall(libc::SYS_unlinkat, libc::AT_FDCWD, name, 0) })
        as c_int
}
