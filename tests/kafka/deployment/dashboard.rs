//! Each of the dashboard's queries, on a real Prometheus that scrapes a running proxy.

use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::process::{self, Process, checkout};
use crate::support::proxy::Proxy;
use crate::support::raw::Batch;
use crate::support::retry;

#[test]
fn every_query_of_the_dashboard_gives_a_number() {
    let cluster = Cluster::shared();
    let topic = cluster.topic("dashboard", 1);
    let proxy = Proxy::deduplicating(cluster, &topic);
    let (address, settings) = (proxy.ports.address(20), proxy.dir.join("prometheus.yml"));
    let job = format!(
        "{{ job_name: kdedup, scrape_interval: 500ms, static_configs: [targets: [{:?}]] }}",
        proxy.admin()
    );
    std::fs::write(&settings, format!("scrape_configs: [{job}]")).unwrap();
    process::tool("packages");
    let mut prometheus = process::command("prometheus");
    prometheus.arg("--config.file").arg(settings).args([
        "--web.listen-address",
        &address,
        "--storage.tsdb.path",
    ]);
    prometheus.arg(proxy.dir.join("tsdb"));
    let _prometheus = Process::spawn(prometheus, &proxy.dir.join("prometheus.log"));

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(checkout("packaging/grafana.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(panels.len() > 10);
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let mut connection = proxy.connect(&topic, 0);
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query =
            target["expr"].as_str().unwrap().replace("$topic", ".*").replace("$__rate_interval", "1m");
        retry(&query, || {
            connection.produce(&topic, 0, &Batch::keys(["a", "a"]));
            let answer = agent.get(format!("http://{address}/api/v1/query")).query("query", &query).call();
            let text = answer
                .and_then(|mut answer| answer.body_mut().read_to_string())
                .map_err(|error| error.to_string())?;
            let answer: Value = serde_json::from_str(&text).unwrap();
            let number =
                answer["data"]["result"][0]["value"][1].as_str().and_then(|text| text.parse::<f64>().ok());
            number.filter(|number| number.is_finite()).ok_or(text)
        });
    }
}
