//! The `[schema_registry]` table, and the schema file of a rule.

use std::path::Path;

use super::sources::{Sources, read_text};
use super::values::choice;
use crate::cluster::{Api, RegistryLogin, RegistrySettings, RegistryUrl};
use crate::rules::value::{Document, SchemaFile};

pub fn registry(sources: &mut Sources) -> Option<RegistrySettings> {
    if sources.has("schema_registry") {
        sources.require("schema_registry", &["url"]);
    }
    let urls: Option<Vec<RegistryUrl>> = sources.list("schema_registry.url");
    if urls.as_ref().is_some_and(Vec::is_empty) {
        sources.reject("schema_registry.url", "name at least one URL");
    }
    let (login, ca) = (login(sources), sources.path("schema_registry.ca"));
    let kind = choice(&[false, true], |is_global| if is_global { "global" } else { "content" });
    let prefix_is_global_id = sources.get("schema_registry.apicurio_prefix", kind);
    let settings = RegistrySettings { urls: urls?, login, ca, prefix_is_global_id };
    if settings.ca.is_some() && !settings.urls.iter().any(RegistryUrl::is_tls) {
        sources.reject("schema_registry.ca", "the URL asks for no TLS; start it with https://");
    }
    if let Err(error) = Api::new(&settings) {
        sources.reject("schema_registry", error);
    }
    Some(settings)
}

fn login(sources: &mut Sources) -> Option<RegistryLogin> {
    let is_basic = sources.has("schema_registry.username") || sources.has("schema_registry.password_file");
    if is_basic {
        sources.require("schema_registry", &["username", "password_file"]);
    }
    let username = sources.parsed("schema_registry.username");
    let password = sources.secret("schema_registry.password_file");
    let Some(token) = sources.secret("schema_registry.token_file") else {
        return Some(RegistryLogin::Basic { username: username?, password: password? });
    };
    if is_basic {
        sources.reject("schema_registry.token_file", "give a token, or a username and a password, not both");
    } else if !token.trim().bytes().all(|byte| byte.is_ascii_graphic()) {
        sources.reject("schema_registry.token_file", "the file must hold the token alone, on one line");
    }
    Some(RegistryLogin::Bearer(token.trim().to_owned()))
}

/// What the keys `schema` and `message` of a rule's table make of the file that the rule has so far.
pub fn file(earlier: Option<SchemaFile>, table: &str, sources: &mut Sources) -> Option<SchemaFile> {
    let (schema_key, message_key) = (format!("{table}.schema"), format!("{table}.message"));
    let message: Option<String> = sources.parsed(&message_key);
    let (key, documents) = match (sources.path(&schema_key), &earlier) {
        (Some(path), _) => (schema_key, documents(&path)),
        (None, _) if message.is_none() => return earlier,
        (None, Some(earlier)) => (message_key, Ok(earlier.parts().0.to_vec())),
        (None, None) => (message_key, Err("it needs `schema` to name a .proto file".to_owned())),
    };
    let file = documents.map(|documents| SchemaFile::new(documents, message)).and_then(|file| {
        let name = file.parts().0[0].name.clone();
        file.compiled().map(drop).map_err(|error| format!("{name}: {error}")).map(|()| file.clone())
    });
    file.map_err(|problem| sources.reject(&key, problem)).ok()
}

/// The file, and all that it imports. An import's path starts at the file's folder or one above it.
fn documents(path: &Path) -> Result<Vec<Document>, String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut documents = vec![Document { name, text: read_text(path)? }];
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    let mut next = 0;
    while let Some(document) = documents.get(next).filter(|_| next <= Document::COUNT_MAX) {
        let importer = document.name.clone();
        for name in SchemaFile::imports(document).map_err(|error| format!("{importer}: {error}"))? {
            if documents.iter().any(|known| known.name == name) {
                continue;
            }
            let found = path.ancestors().skip(1).map(|folder| folder.join(&name)).find(|path| path.exists());
            let found =
                found.ok_or(format!("{importer} imports {name}, which is not in its folder or one above"))?;
            documents.push(Document { name, text: read_text(&found)? });
        }
        next += 1;
    }
    Ok(documents)
}
