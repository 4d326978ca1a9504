//! The flags that name a topic, and one identity in it.

use crate::admin::status::IdentityRequest;
use crate::rules::{Fingerprint, Pattern};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("named").args(["id", "fingerprint"]))]
pub struct IdentityFlags {
    /// The topic's exact name
    #[arg(long, value_parser = topic_name)]
    topic: String,
    /// The identity's value. Repeat it for each part of the rule's identity, in their order
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    id: Vec<String>,
    /// The identity's fingerprint, from the audit trail
    #[arg(long, value_name = "HEX")]
    fingerprint: Option<Fingerprint>,
    /// The record's key, which match = "latest" needs if it is no part of the identity
    #[arg(long, requires = "id", conflicts_with = "fingerprint", allow_hyphen_values = true)]
    key: Option<String>,
    /// Under scope = "partition", the record's partition [default: any]
    #[arg(long, requires = "id", conflicts_with = "fingerprint", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// The values of --id and --key are in base64
    #[arg(long, requires = "id", conflicts_with = "fingerprint")]
    base64: bool,
}

impl IdentityFlags {
    pub fn request(&self) -> IdentityRequest {
        IdentityRequest {
            topic: self.topic.clone(),
            ids: self.id.clone(),
            fingerprint: self.fingerprint.map(|fingerprint| fingerprint.to_string()),
            key: self.key.clone(),
            partition: self.partition,
            base64: self.base64,
        }
    }
}

fn topic_name(text: &str) -> Result<String, String> {
    let pattern = text.parse::<Pattern>().map_err(|error| error.to_string())?;
    pattern.literal().map(str::to_owned).ok_or("name one topic, without a wildcard".to_owned())
}
