//! `status`, `forget`, the metrics, and who may use them.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use super::{command, json_lines, status, write};
use crate::support::cluster::Cluster;
use crate::support::process::{self, checkout};
use crate::support::proxy::Proxy;
use crate::support::raw::Batch;
use crate::support::wait_until;

#[test]
fn status_names_who_sends_duplicates_and_who_cannot_bypass_the_proxy() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("status", 1);
    let proxy =
        Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name, "--log-format", "json"]).started();
    let mut producer_ids = Vec::new();
    for (client_id, keys) in [("careful", ["a", "b", "c", "d"]), ("loud\u{1b}[2J", ["a", "b", "e", "f"])] {
        let mut connection = proxy.connect(&topic, 0);
        connection.client_id = client_id.into();
        let producer = connection.init_producer();
        write(&mut connection, &topic, &Batch::keys(keys).numbered(producer, 0));
        producer_ids.push(producer.producer_id);
    }

    wait_until("a rate", || status(&proxy)["topics"][0]["duplicates_per_second"].as_f64() > Some(0.0));
    let status = status(&proxy);
    let (entry, shifted) = (&status["topics"][0], &status["shifted_producers"]);
    let figures = ["duplicates", "duplicate_share", "window_keys", "window_held_seconds"]
        .map(|name| entry[name].as_f64());
    assert_eq!(figures, [2.0, 0.25, 6.0, 600.0].map(Some));
    assert_eq!(entry["clients"], json!([{"client_id": "loud\u{1b}[2J", "duplicates": 2}]));
    assert_eq!(
        (&shifted[0]["producer_id"], &shifted[0]["topics"]),
        (&json!(producer_ids[1]), &json!([topic.name]))
    );
    assert_eq!(shifted.as_array().unwrap().len(), 1);

    let text = command(&proxy, &["status"]);
    assert!(text.contains("25.0%") && text.contains("10m of 10m"), "{text}");
    assert_eq!((text.matches(r"loud\u{1b}[2J").count(), text.contains('\u{1b}')), (2, false), "{text}");
    assert!(
        json_lines(&proxy.log()).iter().any(|line| line["level"] == "INFO" && line["message"].is_string())
    );
}

#[test]
fn forget_empties_one_window_for_good() {
    let cluster = Cluster::shared();
    let topics = [cluster.topic("forgotten", 1), cluster.topic("remembered", 1)];
    let mut proxy = Proxy::to(&cluster.bootstrap())
        .args(&["--topic", &topics[0].name, "--topic", &topics[1].name])
        .started();
    let send = |proxy: &Proxy, keys: &[&str]| {
        topics.iter().for_each(|topic| write(&mut proxy.connect(topic, 0), topic, &Batch::keys(keys)));
    };
    send(&proxy, &["a", "b"]);
    assert!(command(&proxy, &["forget", "--topic", &topics[0].name]).contains("it held 2 identities"));
    send(&proxy, &["a"]);
    proxy.restart();
    send(&proxy, &["a", "b"]);
    assert_eq!(cluster.keys(&topics[0]), ["a", "b", "a", "b"]);
    assert_eq!(cluster.keys(&topics[1]), ["a", "b"]);

    let mistyped = proxy.cli(&["forget", "--topic", "other", "--admin", &proxy.admin()]);
    assert_eq!(mistyped.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&mistyped.stderr).contains("no rule matches \"other\""));
}

/// The status code of the answer to a request that is sent exactly as given.
fn answer(proxy: &Proxy, request: &str, headers: &str, body: &str) -> u16 {
    let mut stream = TcpStream::connect(proxy.admin()).unwrap();
    let rest =
        format!("Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n{rest}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

#[test]
fn other_web_pages_can_neither_read_nor_change_anything() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("origins", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let body = json!({"topic": topic.name}).to_string();
    write(&mut proxy.connect(&topic, 0), &topic, &Batch::keys(["a"]));
    for (request, headers, expected) in [
        ("POST /api/forget", "Host: localhost\r\nOrigin: https://page.example", 403),
        ("POST /api/forget", "Host: page.example\r\nOrigin: http://page.example", 403),
        ("GET /api/forget", "Host: localhost", 405),
        ("GET /api/status", "Host: page.example", 403),
        ("GET /readyz", "Host: page.example", 200),
    ] {
        assert_eq!(answer(&proxy, request, headers, &body), expected, "{request} {headers}");
    }
    assert_eq!(status(&proxy)["topics"][0]["window_keys"], 1);
    assert_eq!(answer(&proxy, "POST /api/forget", "Host: localhost\r\nOrigin: http://localhost", &body), 200);
    assert_eq!(status(&proxy)["topics"][0]["window_keys"], 0);
}

#[test]
fn beyond_loopback_forget_needs_a_token_which_a_reload_can_bring() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("token", 1);
    let mut proxy = Proxy::to(&cluster.bootstrap()).args(&["--topic", &topic.name]).config("");
    let admin = proxy.admin();
    *proxy.args.iter_mut().find(|arg| **arg == admin).unwrap() = admin.replace("127.0.0.1", "0.0.0.0");
    proxy.start();
    for (name, token) in [("right", "sesame\r\n"), ("wrong", "barley")] {
        std::fs::write(proxy.dir.join(name), token).unwrap();
    }
    let refusal = |flags: &[&str]| {
        let output = proxy.cli(&[&["forget", "--topic", &topic.name, "--admin", &admin], flags].concat());
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };
    assert!(refusal(&["--admin-token-file", "right"]).unwrap().contains("give the proxy admin.token_file"));
    super::reload(&proxy, "[admin]\ntoken_file = 'right'");
    assert!(refusal(&[]).unwrap().contains("this needs the token"));
    assert!(refusal(&["--admin-token-file", "wrong"]).unwrap().contains("the token is wrong"));
    assert_eq!(refusal(&["--config", "kdedup.toml"]), None);
    assert!(!(proxy.log() + &proxy.get("/api/status").unwrap()).contains("sesame"));
}

#[test]
fn metrics_pass_promtool_and_are_those_that_the_manual_and_the_alerts_name() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("metrics", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let mut connection = proxy.connect(&topic, 0);
    write(&mut connection, &topic, &Batch::keys(["a", "a"]));
    proxy.wait_until_followed(&topic);
    let text = proxy.get("/metrics").unwrap();
    let scrape = proxy.dir.join("metrics.txt");
    std::fs::write(&scrape, &text).unwrap();
    process::tool("packages");
    process::run(
        process::command("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(scrape).unwrap()),
    );
    process::run(
        process::command("promtool").args(["test", "rules"]).arg(checkout("packaging/alerts.test.yml")),
    );

    let read = |path| std::fs::read_to_string(checkout(path)).unwrap();
    let served: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let (manual, alerts) = (read("docs/metrics.md"), read("packaging/alerts.yml"));
    let metrics = proxy.metrics();
    let labels = metrics
        .0
        .iter()
        .flat_map(|sample| ["outcome", "reason", "limit"].map(|name| sample.labels.get(name)));
    for name in served.iter().copied().chain(labels.flatten().map(String::as_str)) {
        assert!(manual.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
    }
    for word in alerts.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':') {
        assert!(
            !word.starts_with("kdedup_") || served.contains(&word),
            "an alert uses {word}, which is not served"
        );
    }
    assert!(metrics.sum("kdedup_connections_open", &[]) >= 1.0);
    assert_eq!(metrics.sum("kdedup_added_latency_seconds_count", &[]), 1.0);
}
