//! Where the schema registry is, and how to log in.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use ureq::http::Uri;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistrySettings {
    /// Servers of one registry, tried in order.
    pub urls: Vec<RegistryUrl>,
    /// In place of any that the URLs have.
    pub login: Option<RegistryLogin>,
    /// The system's roots if absent.
    pub ca: Option<PathBuf>,
    /// Which of Apicurio's ids a prefix has, if not the one that is usual for its length.
    pub prefix_is_global_id: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryUrl {
    /// Without a login, or a slash at its end.
    pub(super) base: String,
    pub(super) login: Option<RegistryLogin>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum RegistryLogin {
    Basic { username: String, password: String },
    Bearer(String),
}

impl RegistryUrl {
    pub fn is_tls(&self) -> bool {
        self.base.starts_with("https:")
    }

    /// Apicurio's own API, if this is where it serves Confluent's.
    pub(super) fn apicurio(&self) -> Option<String> {
        self.base.rsplit_once("/apis/ccompat/").map(|(root, _)| format!("{root}/apis/registry/v2"))
    }
}

/// No error repeats the text, as it may hold a password.
impl FromStr for RegistryUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL such as http://HOST:8081 or https://HOST/apis/ccompat/v7";
        let (scheme, rest) = text.split_once("://").ok_or(EXPECTED)?;
        // Cloud secrets have slashes, and people paste them as they are.
        let (login, place) =
            rest.rsplit_once('@').map_or((None, rest), |(login, place)| (Some(login), place));
        let base = format!("{}://{}", scheme.to_ascii_lowercase(), place.trim_end_matches('/'));
        let uri: Uri = base.parse().map_err(|_| EXPECTED)?;
        if !matches!(uri.scheme_str(), Some("http" | "https")) || base.contains(['?', '#']) {
            return Err(EXPECTED);
        }
        if base.contains("/apis/registry/") {
            return Err("name Apicurio by the path of Confluent's API, as in https://HOST/apis/ccompat/v7");
        }
        let login = login.map(|login| {
            let (username, password) = login.split_once(':').unwrap_or((login, ""));
            let [username, password] =
                [username, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
            RegistryLogin::Basic { username, password }
        });
        Ok(Self { base, login })
    }
}

impl fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(a login)")
    }
}
