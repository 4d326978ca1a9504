//! Child processes that cannot outlive the tests, and the tools that `scripts/setup` installs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};

use parking_lot::Mutex;
use rustix::process::Pid;
pub use rustix::process::Signal;

use super::{retry, unique};

thread_local! {
    static FAILURE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Killed when dropped. If the test is failing, the end of its log is printed, and then the failure
/// again, which would otherwise be pages above the end of the output.
pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    /// Runs a `command`, appending all of its output to `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Self {
        command.stdin(Stdio::null()).stdout(append_to(log));
        Self::start(command, log)
    }

    /// Like `spawn`, but with pipes for standard input and output.
    pub fn spawn_piped(mut command: Command, log: &Path) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self::start(command, log)
    }

    fn start(mut command: Command, log: &Path) -> Self {
        // The kernel kills a child when the thread that started it ends, so one lasting thread starts all.
        type Order = (Command, mpsc::Sender<std::io::Result<Child>>);
        static PARENT: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
            note_failures();
            let (sender, orders) = mpsc::channel::<Order>();
            std::thread::spawn(move || {
                for (mut command, reply) in orders {
                    reply.send(command.spawn()).ok();
                }
            });
            sender
        });
        command.stderr(append_to(log));
        let (reply, spawned) = mpsc::channel();
        PARENT.send((command, reply)).unwrap();
        Self { child: spawned.recv().unwrap().expect("cannot run setpriv"), log: log.to_owned() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        retry("a process to end", || self.child.try_wait().unwrap().ok_or(self.log.clone()))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// A size from `/proc/PID/status`, such as `VmRSS` or its peak, `VmHWM`.
    pub fn memory_bytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).expect("the process has ended");
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.starts_with("\tat ")).collect();
            let end = lines[lines.len().saturating_sub(25)..].join("\n");
            eprintln!(
                "--- the end of {}\n{end}\n--- {:.600}",
                self.log.display(),
                FAILURE.with_borrow(String::clone)
            );
        }
    }
}

fn note_failures() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |failure| {
        FAILURE.set(failure.to_string());
        report(failure);
    }));
}

/// A command whose process dies with this one, even if this one is killed.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program);
    command
}

/// A JVM that starts quickly, with the folders and jars of these parts of `scripts/setup`.
pub fn java(parts: &[&str]) -> Command {
    let class_path: Vec<_> = parts.iter().map(|part| format!("{0}:{0}/*", tool(part).display())).collect();
    let mut java = command("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xms128m", "-Xmx768m"]);
    java.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
    java.args(["-Dorg.slf4j.simpleLogger.showDateTime=true", "-cp", &class_path.join(":")]);
    java
}

/// Runs a command to its end and returns its standard output. It must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}\n{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// The folder of one part of `scripts/setup`, which is installed if it is missing.
pub fn tool(part: &str) -> PathBuf {
    static FOUND: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let find = || run(Command::new(checkout("scripts/setup")).args(["--where", part])).trim().into();
    FOUND.lock().entry(part.to_owned()).or_insert_with(find).clone()
}

/// Raises this process's limit of open files as far as it may go.
pub fn allow_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A new folder under `target/tmp`. It stays for inspection until the next run.
pub fn scratch(name: &str) -> PathBuf {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let runs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kafka");
        for run in fs::read_dir(&runs).into_iter().flatten().flatten() {
            if !Path::new("/proc").join(run.file_name()).exists() {
                fs::remove_dir_all(run.path()).ok();
            }
        }
        let root = runs.join(std::process::id().to_string());
        fs::remove_dir_all(&root).ok();
        root
    });
    let dir = ROOT.join(unique(name));
    fs::create_dir_all(&dir).unwrap();
    dir
}

fn append_to(log: &Path) -> File {
    File::options().create(true).append(true).open(log).unwrap()
}
