//! `kdedup forget`: empties a topic's window in a running proxy.

use super::admin_client::Target;
use super::output;
use crate::admin::status::{ForgetRequest, Forgotten};
use crate::rules::Pattern;

const EXAMPLES: &str = "\
Examples:
  kdedup forget --topic orders
  kdedup forget --topic orders --admin kdedup.example.com:9644 --admin-token-file token

What is forgotten stays forgotten across restarts.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The topic's exact name
    #[arg(long, value_parser = topic_name)]
    topic: String,
    #[command(flatten)]
    target: Target,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let request = serde_json::to_string(&ForgetRequest { topic: arguments.topic.clone() })?;
    let Forgotten { identities } = arguments.target.call("/api/forget", Some(request))?;
    output::print(&format!(
        "The window of {} is empty; it held {} identities.",
        arguments.topic,
        output::count(identities)
    ))
}

fn topic_name(text: &str) -> Result<String, String> {
    let pattern = text.parse::<Pattern>().map_err(|error| error.to_string())?;
    pattern.literal().map(str::to_owned).ok_or("name one topic, without a wildcard".to_owned())
}
