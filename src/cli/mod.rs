//! The command line: settings, and a file for each command.

mod admin_client;
mod check;
mod compaction;
mod explain;
mod fields;
mod forget;
mod identity;
pub mod logging;
pub mod output;
mod reload;
mod run;
mod scan;
pub mod settings;
mod shared_store;
mod status;
mod topic_configs;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use settings::SettingsError;

const EXAMPLES: &str = "\
Examples:
  kdedup check --upstream localhost:9092 --topic orders
  kdedup run --upstream localhost:9092 --topic orders --action observe
  kdedup status
  kdedup run --upstream localhost:9092 --topic orders --window 10m

Clients then use 127.0.0.1:19092 as their bootstrap server.
Exit status: 0 fine, 1 failed, 2 bad usage or settings.";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  kdedup completions bash > ~/.local/share/bash-completion/completions/kdedup
  kdedup completions fish > ~/.config/fish/completions/kdedup.fish";

/// A Kafka proxy that drops duplicate records before they reach the log
#[derive(Parser)]
#[command(name = "kdedup", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Run(Box<run::Arguments>),
    /// Validate the settings, then try them on the cluster
    Check(Box<check::Arguments>),
    /// Read topics and report the duplicates already in them. Changes nothing
    Scan(Box<scan::Arguments>),
    /// Show what a running proxy is doing, topic by topic
    Status(status::Arguments),
    /// Say whether a running proxy knows an identity, and where its first copy is
    Explain(explain::Arguments),
    /// Empty a topic's window in a running proxy, or take one identity out of it, before a deliberate replay
    Forget(forget::Arguments),
    /// Print a shell's completion script
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Check(arguments) => check::main(&arguments),
        Command::Scan(arguments) => scan::main(&arguments),
        Command::Status(arguments) => status::main(&arguments),
        Command::Explain(arguments) => explain::main(&arguments),
        Command::Forget(arguments) => forget::main(&arguments),
        Command::Completions { shell } => completions(shell),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let text = format!("{error:#}");
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{}", output::printable(&text));
    } else {
        // With standard error closed, the exit status is all that can be said.
        let _ =
            text.lines().try_for_each(|line| writeln!(io::stderr(), "error: {}", output::printable(line)));
    }
    ExitCode::from(if error.is::<SettingsError>() { 2 } else { 1 })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kdedup", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}

/// For a command that talks to the cluster and then ends.
fn block_on<T>(task: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(task);
    // A name look-up that hangs must not keep the process.
    runtime.shutdown_background();
    Ok(outcome)
}
