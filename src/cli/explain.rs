//! `kdedup explain`: what a running proxy knows of one identity.

use std::time::Duration;

use super::admin_client::Target;
use super::identity::IdentityFlags;
use super::output::{self, printable};
use super::status::rules_table;
use crate::admin::status::{Explanation, FirstCopy};

const EXAMPLES: &str = "\
Examples:
  kdedup explain --topic orders --id order-1234
  kdedup explain --topic orders --id customer-7 --id 42 --json
  kdedup explain --topic orders --fingerprint 5f0c6a1be3d94472a8c1e07b

It needs the admin token, as forget does.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_group("named", |group| group.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    identity: IdentityFlags,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let request = serde_json::to_string(&arguments.identity.request())?;
    let answer: Explanation = arguments.target.call("/api/explain", Some(request))?;
    if arguments.json { output::print_json(&answer) } else { output::print(&text(&answer)) }
}

fn text(answer: &Explanation) -> String {
    let mut lines = vec![format!("{}.", answer.meaning), String::new()];
    if let Some((since, age)) = answer.since.as_ref().zip(answer.age_seconds) {
        lines.push(format!(
            "Since:        {since}, {} ago",
            output::duration(Duration::from_secs(age as u64))
        ));
    }
    if let Some(FirstCopy { partition, offset, time }) = &answer.first_copy {
        let time = time.as_deref().unwrap_or("none");
        lines.push(format!("First copy:   partition {partition}, offset {offset}, timestamp {time}"));
    } else if let Some(problem) = &answer.log_problem {
        lines.push(format!("First copy:   not found: {problem}"));
    }
    lines.push(format!("Fingerprint:  {}", answer.fingerprint));
    if answer.warming {
        lines.push("The window is still being read from the log.".to_owned());
    }
    let lines: String = lines.iter().map(|line| printable(line) + "\n").collect();
    format!("{lines}\n{}", rules_table(answer.rule.as_slice()))
}
