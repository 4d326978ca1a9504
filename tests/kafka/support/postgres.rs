//! A PostgreSQL server of a test's own, ready for logical replication.

use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::ports::Ports;
use super::process::{self, Process, Signal};
use super::wait_until;

/// The user and group `nobody`. PostgreSQL does not run as root.
const NOBODY: u32 = 65534;

/// The user `postgres` needs no password for the database `postgres`.
pub struct Postgres {
    server: Process,
    ports: Ports,
    /// Outside the checkout, which `nobody` may be unable to reach.
    _data: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let (data, ports) = (TempDir::with_prefix("kdedup-postgres-").unwrap(), Ports::reserve());
        if is_root() {
            chown(&data, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut initdb = unprivileged("initdb", data.path());
        process::run(initdb.args([
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-A",
            "trust",
            "-U",
            "postgres",
        ]));

        let mut postgres = unprivileged("postgres", data.path());
        postgres.args(["-h", "127.0.0.1", "-p", &ports.first.to_string(), "--unix_socket_directories="]);
        postgres.args(["--wal_level=logical", "--fsync=off", "--autovacuum=off"]);
        let server = Process::spawn(postgres, &process::scratch("postgres").join("postgres.log"));
        let mut this = Self { server, ports, _data: data };
        wait_until("PostgreSQL", || {
            assert!(this.server.is_running(), "PostgreSQL has ended");
            this.psql().args(["-c", "SELECT"]).output().unwrap().status.success()
        });
        this
    }

    pub fn port(&self) -> u16 {
        self.ports.first
    }

    /// Returns a line for each row, with `|` between the columns.
    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        process::run(self.psql().args(["-c", sql]))
    }

    #[track_caller]
    pub fn run_file(&self, file: &Path) {
        process::run(self.psql().arg("-f").arg(file));
    }

    fn psql(&self) -> Command {
        let mut psql = process::command(process::tool("postgres").join("psql"));
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"]);
        psql.arg(format!("postgresql://postgres@{}/postgres", self.ports.address(0)));
        psql
    }
}

impl Drop for Postgres {
    /// A server that is killed leaves its shared memory behind.
    fn drop(&mut self) {
        if self.server.is_running() {
            self.server.signal(Signal::QUIT);
            self.server.wait();
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn unprivileged(program: &str, data: &Path) -> Command {
    let mut command = Command::new("setpriv");
    if is_root() {
        command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()]);
    }
    command.args(["--pdeathsig", "KILL", "--"]).arg(process::tool("postgres").join(program));
    command.arg("-D").arg(data).current_dir(data);
    command
}
