//! `kdedup forget`: empties a topic's window in a running proxy, or takes one identity out of it.

use super::admin_client::Target;
use super::identity::IdentityFlags;
use super::output;
use crate::admin::status::{ForgetRequest, Forgotten};

const EXAMPLES: &str = "\
Examples:
  kdedup forget --topic orders
  kdedup forget --topic orders --id order-1234
  kdedup forget --topic orders --admin kdedup.example.com:9644 --admin-token-file token

What is forgotten stays forgotten across restarts.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    identity: IdentityFlags,
    #[command(flatten)]
    target: Target,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let request = arguments.identity.request();
    let topic = request.topic.clone();
    if request.ids.is_empty() && request.fingerprint.is_none() {
        let request = serde_json::to_string(&ForgetRequest { topic: topic.clone() })?;
        let Forgotten { identities } = arguments.target.call("/api/forget", Some(request))?;
        return output::print(&format!(
            "The window of {topic} is empty; it held {} identities.",
            output::count(identities)
        ));
    }
    let request = serde_json::to_string(&request)?;
    output::print(&match arguments.target.call("/api/forget-identity", Some(request))? {
        Forgotten { identities: 0 } => format!("The window of {topic} did not have that identity."),
        _ => format!("The identity is forgotten, so its next copy is written to {topic}."),
    })
}
