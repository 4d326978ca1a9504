//! Fetches a schema and its references. It blocks, and calls no host but those of the settings.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{RegistryLogin, RegistrySettings, RegistryUrl};
use crate::cluster::tls::TlsError;
use crate::cluster::web;
use crate::rules::value::{Document, Format, Schema, SchemaError, SchemaName};

/// For one server to give a schema with all its references.
const PATIENCE: Duration = Duration::from_secs(10);
/// JSON's escapes make an answer longer than its schema.
const ANSWER_BYTES_MAX: u64 = 4 * Document::BYTES_MAX as u64;
const IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Api {
    agent: ureq::Agent,
    settings: RegistrySettings,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegistryError {
    #[error("the schema registry cannot be used: {0}")]
    Away(String),
    #[error("the schema registry does not have it, or one of its references")]
    Missing,
    #[error("the schema cannot be used: {}", .0.to_string().escape_debug())]
    Unusable(#[from] SchemaError),
}

/// One server, until a deadline.
struct Call<'a> {
    api: &'a Api,
    url: &'a RegistryUrl,
    deadline: Instant,
}

/// Where a text is, as a URL.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Place {
    Confluent(String),
    Apicurio(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    /// Absent for Avro.
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

/// Confluent's API gives a subject and a number, and Apicurio's a group, an artifact and any text.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    name: String,
    #[serde(alias = "artifactId")]
    subject: String,
    group_id: Option<String>,
    version: serde_json::Value,
}

impl Api {
    pub fn new(settings: &RegistrySettings) -> Result<Self, TlsError> {
        let uses_tls = settings.urls.iter().any(RegistryUrl::is_tls);
        Ok(Self { agent: web::agent(uses_tls, settings.ca.as_deref())?, settings: settings.clone() })
    }

    pub(super) fn has_same_ids_as(&self, other: &Self) -> bool {
        let bases = |api: &Self| Vec::from_iter(api.settings.urls.iter().map(|url| url.base.clone()));
        bases(self) == bases(other) && self.settings.prefix_is_global_id == other.settings.prefix_is_global_id
    }

    /// With the size of its texts.
    pub(super) fn schema(&self, name: SchemaName) -> Result<(Schema, usize), RegistryError> {
        let (format, documents) = self.first_answer(|call| call.documents(name))?;
        let bytes = documents.iter().map(|document| document.text.len()).sum();
        Ok((Schema::compile(format, &documents)?, bytes))
    }

    /// Whether a server answers, and takes the login. Not having the schema is an answer.
    pub fn check(&self) -> Result<(), RegistryError> {
        match self.first_answer(|call| call.json::<Registered>(&format!("{}/schemas/ids/1", call.url.base))) {
            Err(error @ RegistryError::Away(_)) => Err(error),
            _ => Ok(()),
        }
    }

    fn first_answer<T>(&self, ask: impl Fn(&Call) -> Result<T, RegistryError>) -> Result<T, RegistryError> {
        let mut problems = Vec::new();
        for url in &self.settings.urls {
            match ask(&Call { api: self, url, deadline: Instant::now() + PATIENCE }) {
                Err(RegistryError::Away(problem)) => problems.push(format!("{}: {problem}", url.base)),
                answer => return answer,
            }
        }
        Err(RegistryError::Away(problems.join("; ")))
    }
}

impl Call<'_> {
    /// The schema comes first. Fetching ends just past the limits, which `Schema::compile` then names.
    fn documents(&self, name: SchemaName) -> Result<(Format, Vec<Document>), RegistryError> {
        let (root, mut format) = self.place(name)?;
        let mut queue = VecDeque::from([("schema".to_owned(), root.clone())]);
        let (mut seen, mut documents, mut bytes) = (HashSet::from([root]), Vec::new(), 0);
        while let Some((name, place)) = queue.pop_front()
            && documents.len() <= Document::COUNT_MAX
            && bytes <= Document::BYTES_MAX
        {
            let Registered { schema: text, schema_type, references } = self.fetch(&place)?;
            if *format.get_or_insert(format_of(schema_type.as_deref())?) == Format::Json {
                return Ok((Format::Json, vec![Document { name, text: String::new() }]));
            }
            for reference in references.into_iter().flatten().take(Document::COUNT_MAX) {
                let place = self.place_of(&reference, &place);
                queue.extend(seen.insert(place.clone()).then_some((reference.name, place)));
            }
            bytes += text.len();
            documents.push(Document { name, text });
        }
        Ok((format.unwrap_or(Format::Avro), documents))
    }

    /// With the format, where the schema's own answer does not give it. A registry other than Apicurio
    /// has one kind of id.
    fn place(&self, name: SchemaName) -> Result<(Place, Option<Format>), RegistryError> {
        let confluent =
            |path: String| Ok((Place::Confluent(format!("{}/schemas/{path}", self.url.base)), None));
        let prefix_is_global = self.api.settings.prefix_is_global_id;
        let (id, is_global) = match name {
            SchemaName::Guid(guid) => return confluent(format!("guids/{}", uuid::Uuid::from_bytes(guid))),
            SchemaName::Id(id) => (id.into(), prefix_is_global),
            SchemaName::LongId(id) => (id, prefix_is_global.or(Some(true))),
            SchemaName::ContentId(id) => (id, Some(false)),
            SchemaName::GlobalId(id) => (id, Some(true)),
        };
        let Some((apicurio, is_global)) = self.url.apicurio().zip(is_global) else {
            return confluent(format!("ids/{id}"));
        };
        let kind = if is_global { "globalId" } else { "contentId" };
        let found: serde_json::Value =
            self.json(&format!("{apicurio}/search/artifacts?{kind}={id}&limit=1"))?;
        let format = format_of(Some(found["artifacts"][0]["type"].as_str().ok_or(RegistryError::Missing)?))?;
        Ok((Place::Apicurio(format!("{apicurio}/ids/{kind}s/{id}")), Some(format)))
    }

    fn place_of(&self, reference: &Reference, from: &Place) -> Place {
        let segment = |text: &str| utf8_percent_encode(text, IN_A_SEGMENT).to_string();
        let version =
            segment(&reference.version.as_str().map_or(reference.version.to_string(), str::to_owned));
        let (subject, group) =
            (segment(&reference.subject), reference.group_id.as_deref().unwrap_or("default"));
        match (from, self.url.apicurio()) {
            (Place::Apicurio(_), Some(base)) => Place::Apicurio(format!(
                "{base}/groups/{}/artifacts/{subject}/versions/{version}",
                segment(group)
            )),
            _ => Place::Confluent(format!("{}/subjects/{subject}/versions/{version}", self.url.base)),
        }
    }

    fn fetch(&self, place: &Place) -> Result<Registered, RegistryError> {
        match place {
            Place::Confluent(url) => self.json(url),
            Place::Apicurio(url) => {
                let references = self.json(&format!("{url}/references"))?;
                Ok(Registered { schema: self.text(url)?, schema_type: None, references })
            }
        }
    }

    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<T, RegistryError> {
        let unexpected =
            |_| RegistryError::Away("its answer is not that of a registry with Confluent's API".into());
        serde_json::from_str(&self.text(url)?).map_err(unexpected)
    }

    fn text(&self, url: &str) -> Result<String, RegistryError> {
        let away = |error| match error {
            ureq::Error::BodyExceedsLimit(_) => SchemaError::new("it has over 2 MiB").into(),
            error => RegistryError::Away(error.to_string()),
        };
        let left = self.deadline.saturating_duration_since(Instant::now());
        let mut request = self.api.agent.get(url).config().timeout_global(Some(left)).build();
        match self.api.settings.login.as_ref().or(self.url.login.as_ref()) {
            Some(RegistryLogin::Basic { username, password }) => {
                let secret = BASE64_STANDARD.encode(format!("{username}:{password}"));
                request = request.header("authorization", format!("Basic {secret}"));
            }
            Some(RegistryLogin::Bearer(token)) => {
                request = request.header("authorization", format!("Bearer {token}"))
            }
            None => {}
        }
        let mut response = request.call().map_err(away)?;
        match response.status().as_u16() {
            200 => response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_string().map_err(away),
            // An id that is too large for the registry's type is refused, and is no fault of the registry.
            400 | 404 | 422 => Err(RegistryError::Missing),
            401 | 403 => {
                Err(RegistryError::Away(format!("it answers {}; check the login", response.status())))
            }
            _ => Err(RegistryError::Away(format!("it answers {}", response.status()))),
        }
    }
}

fn format_of(schema_type: Option<&str>) -> Result<Format, SchemaError> {
    match schema_type.unwrap_or_default() {
        "" | "AVRO" => Ok(Format::Avro),
        "PROTOBUF" => Ok(Format::Protobuf),
        "JSON" => Ok(Format::Json),
        other => Err(SchemaError::new(format!("its type is {other}"))),
    }
}
