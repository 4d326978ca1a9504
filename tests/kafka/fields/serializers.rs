//! Real serializers send 100 events twice, with a time that changes.

use crate::support::admin::Topic;
use crate::support::apicurio::Apicurio;
use crate::support::cluster::Cluster;
use crate::support::fake_registry::FakeRegistry;
use crate::support::process;
use crate::support::proxy::Proxy;
use crate::support::scan::scanned;
use crate::tables::test_cases;

#[derive(Clone, Copy)]
enum Registry {
    Real,
    Fake,
}

test_cases!(confluents:
    avro("avro", "prefix", Registry::Real),
    protobuf("protobuf", "prefix", Registry::Real),
    json_schema("json", "prefix", Registry::Real),
    avro_on_the_fake("avro", "prefix", Registry::Fake),
    protobuf_on_the_fake("protobuf", "prefix", Registry::Fake),
    avro_by_guid("avro", "header", Registry::Fake),
    protobuf_by_guid("protobuf", "header", Registry::Fake),
    json_schema_by_guid("json", "header", Registry::Fake),
);
fn confluents(format: &str, framing: &str, registry: Registry) {
    let fake = FakeRegistry::start();
    let url = if let Registry::Real = registry { Apicurio::shared().url() } else { fake.url.clone() };
    // Two JSON schemas may be two kinds of event, so only a chosen field is the same under both.
    let identities = ["field:/event_id", "field:/price/cents", "field-except:/sent_at"];
    each_event_is_written_once(
        &url,
        "",
        &identities[..if format == "json" { 2 } else { 3 }],
        |bootstrap, topic| {
            let mut python = process::command(process::tool("python").join("bin/python"));
            python.arg("-B").arg(process::checkout("tests/clients/python/serializers.py"));
            process::run(python.args([bootstrap, &topic.name, &url, format, framing]));
        },
    );
}

const PREFIX: &str = "apicurio.registry.headers.enabled=false";
const CONTENT_ID: &str = "apicurio.registry.use-id=contentId";
const FOUR_BYTES: &str = "apicurio.registry.id-handler=io.apicurio.registry.serde.Legacy4ByteIdHandler";

test_cases!(apicurios:
    avro_by_a_global_id_in_a_header("avro", &[], ""),
    avro_by_a_content_id_in_a_header("avro", &[CONTENT_ID], ""),
    avro_by_a_short_global_id_in_a_prefix("avro", &[PREFIX, FOUR_BYTES], "apicurio_prefix = 'global'"),
    protobuf_by_headers("protobuf", &[], ""),
    protobuf_by_a_prefix("protobuf", &[PREFIX], ""),
);
fn apicurios(format: &str, settings: &[&str], toml: &str) {
    let registry = Apicurio::shared();
    let identities = ["field:/event_id+field:/price/cents+field-except:/sent_at"];
    each_event_is_written_once(&registry.url(), toml, &identities, |bootstrap, topic| {
        let mut java = process::java(&["apicurio"]);
        process::run(
            java.args(["ApicurioSender", bootstrap, &topic.name, &registry.own_url(), format]).args(settings),
        );
    });
}

/// The first identity is tried in the write path and in warming, and all of them in a scan.
fn each_event_is_written_once(url: &str, toml: &str, identities: &[&str], send: impl Fn(&str, &Topic)) {
    let cluster = Cluster::shared();
    let (direct, topic) = (cluster.topic("serialized", 1), cluster.topic("serialized", 1));
    let mut proxy = Proxy::to(&cluster.bootstrap())
        .config(&format!("[schema_registry]\nurl = '{url}'\n{toml}"))
        .args(&["--topic", &topic.name, "--identity", identities[0]])
        .started();
    // The registry's first answers can take longer than a write waits, and a scan waits for them.
    send(&cluster.bootstrap(), &direct);
    let config = proxy.dir.join("kdedup.toml");
    for identity in identities {
        let found = scanned(&direct, &["--identity", identity, "--config", config.to_str().unwrap()]);
        assert_eq!(
            ["records", "duplicates", "no_identity"].map(|name| &found[name]),
            [200, 100, 0],
            "{found}"
        );
        assert_eq!(found["conflicts_by_field"]["/sent_at"], 100);
    }

    send(&proxy.bootstrap(), &topic);
    let once = Vec::from_iter((0..100).map(|number| format!("{number:03}")));
    assert_eq!(cluster.keys(&topic), once, "{}", proxy.log());
    proxy.restart_without_state();
    proxy.wait_until_warm(&topic);
    assert_eq!(proxy.status()["topics"][0]["window_keys"], 100);
}
