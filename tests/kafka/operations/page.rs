//! The status page, in a real browser.

use serde_json::json;

use super::browser::Browser;
use super::{rule, write};
use crate::support::cluster::Cluster;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, Record};
use crate::support::wait_until;

const MARKUP: &str = "<img src=x><b>client</b>";

#[test]
fn the_page_follows_the_proxy_and_fetches_nothing_from_elsewhere() {
    let cluster = Cluster::shared();
    let (orders, views) = (cluster.topic("orders", 1), cluster.topic("views", 1));
    let rules = rule(&orders, "") + &rule(&views, "action = 'observe'");
    let mut proxy = Proxy::to(&cluster.bootstrap()).config(&rules).started();
    let origin = format!("http://{}/", proxy.admin());
    let mut page = Browser::open(&origin);
    page.expect("#state, #records, #ages-note", &["Ready", "0", "No duplicates yet."]);

    let mut connection = proxy.connect(&orders, 0);
    connection.client_id = MARKUP.into();
    let producer = connection.init_producer();
    write(
        &mut connection,
        &orders,
        &Batch::keys((0..1200).map(|n| (n % 900).to_string())).numbered(producer, 0),
    );
    write(&mut proxy.connect(&views, 0), &views, &Batch::keys(["a"; 300]));
    page.expect(
        "#records, #duplicates, #duplicates-note, #share, #keys",
        &["1,500", "599", "300 dropped · 299 observed", "39.9%", "901"],
    );
    page.expect("#clients td:first-child, #producers td:first-child", &[MARKUP, "raw", MARKUP]);
    page.expect("#unsure td, #rules td:nth-child(4)", &["None so far.", "any", "any"]);
    write(
        &mut Connection::to_leader(&cluster.bootstrap(), &views, 0),
        &views,
        &Batch::of(vec![Record::keyless("v"); 10_000]),
    );
    let bypass = "document.querySelector('#topics tr:last-child td:nth-child(11)').textContent";
    wait_until("the share that bypasses", || {
        page.evaluate(bypass).as_str().is_some_and(|text| text.starts_with("97."))
    });
    for shape in ["#traffic .forwarded", "#traffic .duplicates", "#ages rect"] {
        let is_drawn =
            format!("[...document.querySelectorAll({shape:?})].some((each) => each.getBBox().height > 20)");
        wait_until(shape, || page.evaluate(&is_drawn) == true);
    }

    page.evaluate("{ const list = document.querySelector('select'); list.selectedIndex = 1; list.dispatchEvent(new Event('change')) }");
    page.expect(
        "#records, #share, #duplicates-legend, #topics td:first-child",
        &["1,200", "25.0%", "Dropped", &orders.name],
    );
    page.call(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": false}),
    );
    assert_eq!(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);

    let of_kind = |method: &'static str| page.events.iter().filter(move |event| event["method"] == method);
    let urls: Vec<_> = of_kind("Network.requestWillBeSent")
        .map(|event| event["params"]["request"]["url"].as_str().unwrap())
        .collect();
    assert!(
        urls.len() > 5 && urls.iter().all(|url| url.starts_with(&origin) || *url == "data:,"),
        "{urls:?}"
    );
    assert_eq!(of_kind("Runtime.exceptionThrown").chain(of_kind("Log.entryAdded")).next(), None);

    proxy.kill();
    page.expect("#state", &["No answer from the proxy"]);
    proxy.start();
    page.expect("#state, #records, #keys", &["Ready", "0", "900"]);
}
