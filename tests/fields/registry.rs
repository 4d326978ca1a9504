//! What the registry is asked, how often, and what a writer is told meanwhile.

use std::sync::Arc;
use std::time::Duration;

use kdedup::cluster::{Api, RegistryLogin, RegistrySettings, SchemaRegistry};
use kdedup::rules::value::{Fault, Format, Registry, SchemaName};
use serde_json::{Value, json};

use crate::fake_registry::FakeRegistry;

fn settings(urls: &[&str]) -> RegistrySettings {
    let urls = urls.iter().map(|url| url.parse().unwrap()).collect();
    RegistrySettings { urls, login: None, ca: None, prefix_is_global_id: None }
}

fn client(settings: &RegistrySettings) -> SchemaRegistry {
    SchemaRegistry::new(Some(Api::new(settings).unwrap()))
}

fn avro(name: &str, field_type: &str, references: &[&str]) -> Value {
    let schema = json!({"type": "record", "name": name, "fields": [{"name": "id", "type": field_type}]});
    let references =
        references.iter().map(|subject| json!({"name": subject, "subject": subject, "version": 1}));
    json!({"schema": schema.to_string(), "references": Vec::from_iter(references)})
}

fn with_one_schema(fake: FakeRegistry) -> FakeRegistry {
    fake.register("r", avro("R", "int", &[]));
    fake
}

fn at_once(registry: &dyn Registry, id: u32) -> Result<Format, Fault> {
    registry.schema(SchemaName::Id(id)).map(|schema| schema.format())
}

fn awaited(registry: &SchemaRegistry, id: u32) -> Result<Format, Fault> {
    at_once(&registry.patient(), id)
}

fn until(mut is_so: impl FnMut() -> bool) {
    assert!(
        (0..3000).any(|_| is_so() || (std::thread::sleep(Duration::from_millis(10)), false).1),
        "never so"
    );
}

#[test]
fn a_schema_and_a_miss_are_each_asked_for_once() {
    let fake = FakeRegistry::start();
    fake.register("a/b c", avro("Leaf", "int", &["top"]));
    fake.register("left", avro("Left", "Leaf", &["a/b c"]));
    fake.register("top", avro("Top", "Left", &[]));
    fake.register("root", avro("Root", "Left", &["left", "a/b c"]));
    fake.register("broken", json!({"schema": "{"}));
    fake.register("other", json!({"schema": "<a/>", "schemaType": "XSD"}));
    let registry = client(&settings(&[&format!("{}/", fake.url)]));
    assert_eq!(at_once(&registry, 4), Err(Fault::Awaited));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let faults = [Fault::UnusableSchema, Fault::UnusableSchema, Fault::UnknownSchema].map(Err);
                assert_eq!(
                    (awaited(&registry, 4), [5, 6, 7].map(|id| awaited(&registry, id))),
                    (Ok(Format::Avro), faults)
                );
            });
        }
    });
    let asked = fake.state().asked.clone();
    assert!(asked.len() == 7 && asked.values().all(|&times| times == 1), "{asked:?}");
    assert!(asked.contains_key("/subjects/a%2Fb%20c/versions/1"));
}

#[test]
fn nobody_waits_for_a_registry_that_is_slow_or_has_failed_and_it_is_asked_again() {
    let fake = with_one_schema(FakeRegistry::start());
    fake.register("s", avro("S", "int", &[]));
    let registry = client(&settings(&[&fake.url]));
    assert_eq!(awaited(&registry, 1), Ok(Format::Avro));
    fake.state().hangs = true;
    assert_eq!(at_once(&registry, 2), Err(Fault::Awaited));
    until(|| at_once(&registry, 2) == Err(Fault::RegistryAway));
    assert!((3..100).all(|id| at_once(&registry, id) == Err(Fault::RegistryAway)));
    assert_eq!(at_once(&registry, 1), Ok(Format::Avro));

    fake.state().fails_with = Some("503 Service Unavailable".to_owned());
    fake.state().hangs = false;
    let patient = registry.patient();
    assert_eq!(at_once(&patient, 2), Err(Fault::RegistryAway));
    assert!(patient.outcome().unwrap_err().to_string().contains("503"));
    assert!(fake.state().asked.len() <= 5, "only four schemas are asked for at once");
    assert_eq!(at_once(&registry, 200), Err(Fault::RegistryAway));

    fake.state().fails_with = None;
    until(|| at_once(&registry, 2) == Ok(Format::Avro));
}

#[test]
fn values_that_only_look_as_if_they_named_schemas_neither_flood_it_nor_keep_real_ones_out() {
    let fake = with_one_schema(FakeRegistry::start());
    fake.register("s", avro("S", "int", &[]));
    let registry = client(&settings(&[&fake.url]));
    assert_eq!(awaited(&registry, 1), Ok(Format::Avro));
    assert!((1000..21_000).all(|id| awaited(&registry, id) == Err(Fault::UnknownSchema)));
    assert!(fake.state().asked.len() < 1000);
    assert_eq!((at_once(&registry, 1), fake.state().asked["/schemas/ids/1"]), (Ok(Format::Avro), 1));
    until(|| at_once(&registry, 2) == Ok(Format::Avro));
}

#[test]
fn the_least_used_schema_leaves_a_full_cache() {
    let fake = FakeRegistry::start();
    for number in 0..18 {
        fake.register(&number.to_string(), json!({"schema": format!("\"int\"{}", " ".repeat(2_000_000))}));
    }
    let registry = client(&settings(&[&fake.url]));
    for id in (2..=18).flat_map(|id| [1, id]).chain([1, 2]) {
        assert_eq!(awaited(&registry, id), Ok(Format::Avro));
    }
    assert_eq!(["/schemas/ids/1", "/schemas/ids/2"].map(|path| fake.state().asked[path]), [1, 2]);
}

#[test]
fn logins_work_and_stay_out_of_errors() {
    let fake = with_one_schema(FakeRegistry::start());
    let basic = RegistryLogin::Basic { username: "me".into(), password: "p/w@d".into() };
    let in_url = |login: &str| settings(&[&fake.url.replace("://", &format!("://{login}@"))]);
    let with = |login| RegistrySettings { login: Some(login), ..settings(&[&fake.url]) };
    for (wanted, settings) in [
        ("Basic bWU6cC93QGQ=", with(basic)),
        ("Basic bWU6cC93QGQ=", in_url("me:p%2Fw%40d")),
        ("Basic bWU6cC93QGQ=", in_url("me:p/w@d")),
        ("Bearer p/w@d", with(RegistryLogin::Bearer("p/w@d".into()))),
    ] {
        fake.state().wants_authorization = Some(wanted.to_owned());
        assert_eq!(awaited(&client(&settings), 1), Ok(Format::Avro));
        fake.state().wants_authorization = Some("another".to_owned());
        let said = format!("{} {settings:?}", Api::new(&settings).unwrap().check().unwrap_err());
        assert!(
            said.contains("check the login") && !said.contains("w@d") && !said.contains("w%40d"),
            "{said}"
        );
    }
}

#[test]
fn only_the_configured_servers_are_called_and_in_order() {
    let [first, second, elsewhere] = [(); 3].map(|()| with_one_schema(FakeRegistry::start()));
    first.state().fails_with = Some(format!("307 Moved\r\nlocation: {}/schemas/ids/1", elsewhere.url));
    assert_eq!(awaited(&client(&settings(&[&first.url])), 1), Err(Fault::RegistryAway));
    let registry = client(&settings(&[&first.url, &second.url]));
    assert_eq!(awaited(&registry, 1), Ok(Format::Avro));
    assert!(elsewhere.state().asked.is_empty());

    registry.use_api(Api::new(&settings(&[&first.url, &second.url])).ok());
    assert_eq!(at_once(&registry, 1), Ok(Format::Avro));
    registry.use_api(Api::new(&settings(&[&elsewhere.url])).ok());
    assert_eq!(at_once(&registry, 1), Err(Fault::Awaited), "another registry has other ids");
}

#[test]
fn a_certificate_is_checked() {
    let dir = tempfile::tempdir().unwrap();
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let key = own.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "it is the provider that the proxy is built with")]
    let tls = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key);
    let fake = with_one_schema(FakeRegistry::with_tls(Some(Arc::new(tls.unwrap()))));
    for (trusted, expected) in [(own, Ok(Format::Avro)), (other, Err(Fault::RegistryAway))] {
        std::fs::write(dir.path().join("ca.pem"), trusted.cert.pem()).unwrap();
        let settings = RegistrySettings { ca: Some(dir.path().join("ca.pem")), ..settings(&[&fake.url]) };
        assert_eq!(awaited(&client(&settings), 1), expected);
    }
}
