//! Tokens for the proxy's own OAUTHBEARER login: from a file, or by client credentials (RFC 6749, section 4.4).

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::sync::Mutex;

use super::web;

const PATIENCE: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: u64 = 1 << 20;
/// For a token whose endpoint does not say.
const LIFETIME_ASSUMED: Duration = Duration::from_secs(60);
const LIFETIME_MAX: Duration = Duration::from_secs(24 * 3600);
/// So that the connections that wait for a token do not each ask in turn.
const FAILURE_STANDS_FOR: Duration = Duration::from_secs(1);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'*');

/// Clones share a token. Files are read anew for each, so they can be replaced at any time.
#[derive(Clone)]
pub struct Bearer {
    source: TokenSource,
    extensions: Vec<Extension>,
    latest: Arc<Mutex<Latest>>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum TokenSource {
    File(PathBuf),
    Endpoint {
        url: String,
        client_id: String,
        secret_file: PathBuf,
        scope: Option<String>,
        ca: Option<PathBuf>,
    },
}

/// `name=value`, as RFC 7628 sends it.
#[derive(Clone, PartialEq, Eq)]
pub struct Extension(String);

#[derive(Clone, Debug)]
pub enum TokenError {
    /// Asking again may help.
    Away(String),
    Refused(String),
}

#[derive(Default)]
struct Latest {
    /// With when it was asked for, and how long it lasts.
    token: Option<(String, Instant, Duration)>,
    failure: Option<(TokenError, Instant)>,
}

impl PartialEq for Bearer {
    fn eq(&self, other: &Self) -> bool {
        (&self.source, &self.extensions) == (&other.source, &other.extensions)
    }
}

impl Eq for Bearer {}

impl Bearer {
    pub fn new(source: TokenSource, extensions: Vec<Extension>) -> Self {
        Self { source, extensions, latest: Arc::default() }
    }

    /// The client's first message. A token is renewed at half its life, and used to its end if that fails.
    pub(super) async fn greeting(&self) -> Result<Vec<u8>, TokenError> {
        let latest = &mut *self.latest.lock().await;
        let is_fresh = latest.token.as_ref().is_some_and(|(_, at, lifetime)| at.elapsed() < *lifetime / 2);
        if !is_fresh && latest.failure.as_ref().is_none_or(|(_, at)| at.elapsed() >= FAILURE_STANDS_FOR) {
            let (source, asked_at) = (self.source.clone(), Instant::now());
            match crate::store::joined(tokio::task::spawn_blocking(move || source.token()).await).await {
                Ok((token, lifetime)) => {
                    *latest = Latest { token: Some((token, asked_at, lifetime)), failure: None }
                }
                Err(error) => latest.failure = Some((error, Instant::now())),
            }
        }
        match (&latest.token, &latest.failure) {
            (Some((token, at, lifetime)), failure) if failure.is_none() || at.elapsed() < *lifetime => {
                let extensions: String =
                    self.extensions.iter().map(|pair| format!("{}\x01", pair.0)).collect();
                Ok(format!("n,,\x01auth=Bearer {token}\x01{extensions}\x01").into_bytes())
            }
            (_, failure) => Err(failure.clone().expect("asking gives a token or a failure").0),
        }
    }

    /// For when a broker has turned the token down.
    pub(super) async fn discard(&self) {
        self.latest.lock().await.token = None;
    }
}

impl TokenSource {
    /// With its lifetime. It blocks.
    fn token(&self) -> Result<(String, Duration), TokenError> {
        let read = |path: &PathBuf| {
            let unreadable = |error| TokenError::Away(format!("cannot read {}: {error}", path.display()));
            std::fs::read_to_string(path).map(|text| text.trim().to_owned()).map_err(unreadable)
        };
        let (token, lifetime) = match self {
            Self::File(path) => (read(path)?, Duration::ZERO),
            Self::Endpoint { url, client_id, secret_file, scope, ca } => {
                let agent = web::agent(url.starts_with("https:"), ca.as_deref());
                let agent = agent.map_err(|error| TokenError::Away(error.to_string()))?;
                ask(&agent, url, [client_id, &read(secret_file)?], scope.as_deref())?
            }
        };
        match !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) {
            true => Ok((token, lifetime)),
            false => Err(TokenError::Away("the token is empty, or more than one word".into())),
        }
    }
}

fn ask(
    agent: &ureq::Agent,
    url: &str,
    login: [&str; 2],
    scope: Option<&str>,
) -> Result<(String, Duration), TokenError> {
    let away = |error: ureq::Error| TokenError::Away(format!("the token endpoint cannot be used: {error}"));
    let login = login.map(|part| utf8_percent_encode(part, ESCAPED).to_string()).join(":");
    let form = [("grant_type", "client_credentials")].into_iter().chain(scope.map(|scope| ("scope", scope)));
    let request = agent.post(url).config().timeout_global(Some(PATIENCE)).build();
    let request = request.header("authorization", format!("Basic {}", BASE64_STANDARD.encode(login)));
    let mut response = request.header("accept", "application/json").send_form(form).map_err(away)?;
    let text = response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_string().map_err(away)?;
    let (status, answer) = (response.status(), serde_json::from_str::<Value>(&text).unwrap_or_default());
    if let Some(token) = answer["access_token"].as_str().filter(|_| status.is_success()) {
        // Some endpoints give the number as text.
        let seconds = answer["expires_in"].as_u64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
        return Ok((
            token.to_owned(),
            seconds.map_or(LIFETIME_ASSUMED, Duration::from_secs).min(LIFETIME_MAX),
        ));
    }
    let problem = format!(
        "the token endpoint answers {status}, with {:?}",
        answer["error"].as_str().unwrap_or("no token")
    );
    Err(if matches!(status.as_u16(), 400 | 401 | 403) {
        TokenError::Refused(problem)
    } else {
        TokenError::Away(problem)
    })
}

impl FromStr for Extension {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name =
            |name: &str| name != "auth" && !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphabetic());
        let is_value =
            |value: &str| !value.is_empty() && value.bytes().all(|c| c.is_ascii_graphic() || c == b' ');
        match text.split_once('=') {
            Some((name, value)) if is_name(name) && is_value(value) => Ok(Self(text.to_owned())),
            _ => Err(format!("{text:?} is not NAME=VALUE, as in logicalCluster=lkc-123")),
        }
    }
}
