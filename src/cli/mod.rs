//! The command line: settings, and a file for each command.

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
