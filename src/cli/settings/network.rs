//! The `[listen]`, `[upstream]`, `[admin]` and `[limits]` tables.

use super::sources::Sources;
use super::values::{boolean, count, duration, size};
use crate::admin::{AdminSettings, Token};
use crate::cluster::tls::{KeyPairFiles, ListenTls, UpstreamTls};
use crate::cluster::{Address, Bearer, Mechanism, Password, Sasl, TokenSource, Upstream};
use crate::proxy::{Limits, Listen};

/// A secret is no flag, because other users can read a process's arguments.
const TOKEN_VARIABLE: &str = "KDEDUP_ADMIN_TOKEN";

pub fn listen(sources: &mut Sources) -> Option<Listen> {
    let address = sources.parsed("listen.address").unwrap_or(Address::new("127.0.0.1", 19092));
    let advertise: Option<String> = sources.parsed("listen.advertise");
    let nodes = sources.list("listen.nodes").unwrap_or_default();
    let sni: Option<String> = sources.parsed("listen.sni");
    let client_ca = sources.path("listen.tls.client_ca");
    if sources.has("listen.tls") {
        sources.require("listen.tls", &["cert", "key"]);
    }
    let tls = key_pair(sources, "listen.tls").map(|identity| ListenTls { identity, client_ca });
    if let Some(Err(error)) = tls.as_ref().map(ListenTls::load) {
        sources.reject("listen.tls", error);
    }
    let has_proxy_protocol = sources.get("listen.proxy_protocol", boolean) == Some(true);
    Listen::new(address, advertise.as_deref(), nodes, sni.as_deref(), tls)
        .map(|listen| listen.with_proxy_protocol(has_proxy_protocol))
        .map_err(|error| sources.reject(&format!("listen.{}", error.key), error))
        .ok()
}

pub fn upstream(sources: &mut Sources) -> Option<Upstream> {
    if !sources.has("upstream.bootstrap") {
        sources.reject(
            "upstream.bootstrap",
            "name the cluster with --upstream HOST:PORT, or upstream.bootstrap in a file",
        );
    }
    let bootstrap = sources.value("upstream.bootstrap", |value| {
        let text = value.joined()?;
        Ok((Address::parse_list(&text).map_err(|error| error.to_string())?, Address::list_names_tls(&text)))
    });
    if sources.has("upstream.tls.cert") || sources.has("upstream.tls.key") {
        sources.require("upstream.tls", &["cert", "key"]);
    }
    let tls =
        UpstreamTls { ca: sources.path("upstream.tls.ca"), identity: key_pair(sources, "upstream.tls") };
    let is_named_tls = bootstrap.as_ref().is_some_and(|(_, is_named_tls)| *is_named_tls);
    let tls = (is_named_tls || sources.has("upstream.tls")).then_some(tls);
    if let Some(Err(error)) = tls.as_ref().map(UpstreamTls::load) {
        sources.reject("upstream.tls", error);
    }
    let sasl = sasl(sources);
    Some(Upstream { bootstrap: bootstrap?.0, tls, sasl })
}

fn key_pair(sources: &mut Sources, table: &str) -> Option<KeyPairFiles> {
    let (cert, key) = (sources.path(&format!("{table}.cert")), sources.path(&format!("{table}.key")));
    Some(KeyPairFiles { cert: cert?, key: key? })
}

fn sasl(sources: &mut Sources) -> Option<Sasl> {
    let mechanism = sources.parsed("upstream.sasl.mechanism");
    let bearer = bearer(sources, mechanism == Some(Mechanism::OauthBearer));
    let username = sources.parsed("upstream.sasl.username");
    let password = sources.secret("upstream.sasl.password_file");
    if mechanism == Some(Mechanism::OauthBearer) {
        if username.is_some() || password.is_some() {
            sources.reject(
                "upstream.sasl",
                "OAUTHBEARER takes no username or password; give client_id and client_secret_file",
            );
        }
        return bearer.map(Sasl::Bearer);
    }
    if sources.has("upstream.sasl") {
        sources.require("upstream.sasl", &["mechanism", "username", "password_file"]);
    }
    Some(Sasl::Password(Password { mechanism: mechanism?, username: username?, password: password? }))
}

fn bearer(sources: &mut Sources, is_wanted: bool) -> Option<Bearer> {
    let key = |name: &str| format!("upstream.sasl.{name}");
    let [file, secret_file, ca] =
        ["token_file", "client_secret_file", "token_ca"].map(|name| sources.path(&key(name)));
    let [client_id, scope] = ["client_id", "scope"].map(|name| sources.parsed::<String>(&key(name)));
    let extensions = sources.list(&key("extensions"));
    let url = sources.get(&key("token_url"), |text| {
        let uri = text.parse::<ureq::http::Uri>().ok().filter(|_| !text.contains('@'));
        let is_web = uri.is_some_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        is_web
            .then(|| text.to_owned())
            .ok_or("expected a URL without a login, such as https://HOST/oauth2/token")
    });
    let is_endpoint = sources.has(&key("token_url"))
        || [&client_id, &scope].iter().any(|it| it.is_some())
        || secret_file.is_some()
        || ca.is_some();
    match (is_wanted, is_endpoint, file.is_some()) {
        (false, false, false) if extensions.is_none() => {}
        (false, ..) => {
            sources.reject("upstream.sasl", "tokens and extensions need mechanism = \"OAUTHBEARER\"")
        }
        (true, true, false) => {
            sources.require("upstream.sasl", &["token_url", "client_id", "client_secret_file"])
        }
        (true, false, true) => {}
        _ => sources.reject(
            "upstream.sasl",
            "give either token_file, or token_url, client_id and client_secret_file",
        ),
    }
    // Only so that a wrong path is named at once.
    sources.secret(&key("client_secret_file"));
    let source = match file {
        Some(file) => TokenSource::File(file),
        None => {
            TokenSource::Endpoint { url: url?, client_id: client_id?, secret_file: secret_file?, scope, ca }
        }
    };
    Some(Bearer::new(source, extensions.unwrap_or_default()))
}

pub fn admin(sources: &mut Sources) -> AdminSettings {
    AdminSettings { address: admin_address(sources), token: admin_token(sources) }
}

pub fn admin_address(sources: &mut Sources) -> Address {
    sources.parsed("admin.address").unwrap_or(Address::new("127.0.0.1", 9644))
}

pub fn admin_token(sources: &mut Sources) -> Option<Token> {
    let key = "admin.token_file";
    let secret = match std::env::var(TOKEN_VARIABLE) {
        Ok(secret) if !secret.is_empty() && !sources.is_overridden(key) => {
            sources.path(key);
            secret
        }
        _ => sources.secret(key)?,
    };
    secret.parse().map_err(|error| sources.reject(key, error)).ok()
}

pub fn limits(sources: &mut Sources) -> Limits {
    let mut limits = Limits::default();
    for (key, limit) in [
        ("limits.frame", &mut limits.frame_bytes),
        ("limits.decompressed", &mut limits.decompressed_bytes),
        ("limits.buffered", &mut limits.buffered_bytes),
    ] {
        *limit = sources.get(key, size).unwrap_or(*limit);
    }
    for (key, limit) in [
        ("limits.connections", &mut limits.connections),
        ("limits.requests_in_flight", &mut limits.requests_in_flight),
        ("limits.ledgers", &mut limits.ledgers),
    ] {
        *limit = sources.get(key, count).unwrap_or(*limit);
    }
    for (key, limit) in [
        ("limits.producer_idle", &mut limits.producer_idle),
        ("limits.handshake_timeout", &mut limits.handshake_timeout),
        ("limits.stall_timeout", &mut limits.stall_timeout),
        ("limits.idle_timeout", &mut limits.idle_timeout),
        ("limits.drain_timeout", &mut limits.drain_timeout),
    ] {
        *limit = sources.get(key, duration).unwrap_or(*limit);
    }
    if let Err(problem) = limits.check() {
        sources.reject("limits", problem);
    }
    limits
}
