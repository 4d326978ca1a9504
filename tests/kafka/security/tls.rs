//! TLS on either leg, client certificates and SNI.

use std::io::Write;

use kafka_protocol::messages::ApiVersionsRequest;

use super::*;
use crate::support::driver::Client;
use crate::support::hosts::Hosts;
use crate::support::raw::Batch;

#[test]
fn clients_deduplicate_over_tls_mutual_tls_and_sni() {
    let secured = secured();
    let (own, ca) = (secured.identity.toml(), &secured.authority.ca);
    let simple = secured.tls_proxy(TLS).started();
    let listen = format!("tls = {{ {own}, client_ca = {ca:?} }}");
    let mutual = secured.proxy(MUTUAL, &listen, &format!("tls = {{ {own}, ca = {ca:?} }}")).started();
    mutual.wait_for_log("ACLs need SASL");
    let listen = format!("tls = {{ {own} }}\nsni = \"b{{node}}.kafka.test\"");
    let named = secured.proxy(TLS, &listen, &secured.trust()).started();
    let hosts = Hosts::new("127.0.0.1 bootstrap.kafka.test b1.kafka.test b2.kafka.test");

    let application = secured.authority.issue("application", &[]);
    let mut identified = secured.tls_options();
    identified.tls.as_mut().unwrap().identity = Some((application.cert, application.key));
    for client in Client::MAIN {
        let mut driver = Driver::spawn_with(client, &hosts.env());
        secured.assert_deduplicates(&mut driver, &simple.bootstrap(), &secured.tls_options(), "ANONYMOUS");
        // The broker sees the proxy's certificate, so that is the user who needs the right.
        secured.assert_deduplicates(&mut driver, &mutual.bootstrap(), &identified, "CN=kdedup");
        let bootstrap = format!("bootstrap.kafka.test:{}", named.ports.first);
        secured.assert_deduplicates(&mut driver, &bootstrap, &secured.tls_options(), "ANONYMOUS");
    }
    assert!(Connection::try_open(&named.ports.address(2)).is_err(), "SNI needs no port for each broker");
}

#[test]
fn each_leg_has_tls_by_itself_and_large_frames_cross_it() {
    let secured = secured();
    let topic = secured.topic_for("ANONYMOUS");
    let upstream_only = secured.proxy(TLS, "", &secured.trust()).started();
    let large = |key: &str| crate::support::raw::Record::new(key, vec![b'x'; 400_000]);
    let mut producer = upstream_only.connect(&topic, 0);
    let keys: Vec<_> = (0..20).map(|n| format!("{n:02}")).collect();
    for key in &keys {
        assert_eq!(producer.produce(&topic, 0, &Batch::of([large(key), large(key)])).error_code, 0);
    }

    let listen = format!("tls = {{ {} }}", secured.identity.toml());
    let listen_only = secured.proxy(crate::support::cluster::PLAINTEXT, &listen, "").started();
    let mut consumer = Driver::producer(Client::FranzGo, &listen_only.bootstrap(), &secured.tls_options());
    assert_eq!(consumer.consume(&topic, &topic.name, keys.len()), keys);
}

#[test]
fn a_wrong_ca_name_or_certificate_upstream_is_named() {
    let secured = secured();
    let by_ip = secured.cluster.bootstrap_of(TLS).replace("localhost", "127.0.0.1");
    let stranger = Authority::new();
    let cases = [
        (
            secured.proxy(TLS, "", &format!("tls = {{ ca = {:?} }}", stranger.ca)),
            "not signed by a trusted CA",
        ),
        (
            secured.proxy(TLS, "", "tls = {}").env("SSL_CERT_FILE", stranger.ca.to_str().unwrap()),
            "trusted CA",
        ),
        (
            Proxy::to(&by_ip).config(&format!("[upstream]\n{}", secured.trust())),
            "not valid for name \"127.0.0.1\"",
        ),
        (secured.proxy(MUTUAL, "", &secured.trust()), "certificate"),
        (secured.proxy(TLS, "", ""), "answered with TLS; set upstream.tls"),
        (secured.proxy(LOGIN, "", &secured.trust()), "may not use TLS"),
    ];
    for (mut proxy, cause) in cases {
        proxy.spawn();
        proxy.wait_for_log(cause);
        let mut client = Connection::open(&proxy.bootstrap());
        assert!(client.try_call(0, &ApiVersionsRequest::default()).is_err(), "{cause}");
    }
}

#[test]
fn the_systems_roots_are_trusted_when_no_ca_is_given() {
    let secured = secured();
    let proxy =
        secured.proxy(TLS, "", "tls = {}").env("SSL_CERT_FILE", secured.authority.ca.to_str().unwrap());
    let proxy = proxy.started();
    assert_eq!(Connection::open(&proxy.bootstrap()).metadata(&[]).unwrap().brokers.len(), 2);
}

#[test]
fn a_client_with_a_wrong_ca_name_or_certificate_is_told_and_logged() {
    let secured = secured();
    let topic = secured.topic_for("ANONYMOUS");
    let listen = format!("tls = {{ {}, client_ca = {:?} }}", secured.identity.toml(), secured.authority.ca);
    let proxy = secured.proxy(TLS, &listen, &secured.trust()).started();
    let (trusted, stranger) = (&secured.authority, &Authority::new());
    let (by_ip, by_name) = (proxy.bootstrap(), format!("localhost:{}", proxy.ports.first));
    let forged = Some(stranger.issue("application", &[]));
    for (client, bootstrap, authority, identity, told, logged) in [
        (Client::FranzGo, &by_ip, stranger, None, "unknown authority", "turned down the proxy's certificate"),
        (Client::FranzGo, &by_name, trusted, None, "not localhost", "turned down the proxy's certificate"),
        (Client::Librdkafka, &by_ip, trusted, None, "certificate required", "sent no client certificate"),
        (Client::Librdkafka, &by_ip, stranger, None, "certificate verify failed", "does not trust the CA"),
        (Client::Librdkafka, &by_ip, trusted, forged, "alert", "TLS with the client failed"),
    ] {
        let tls =
            Tls { ca: authority.ca.clone(), identity: identity.map(|issued| (issued.cert, issued.key)) };
        let options = Options { tls: Some(tls), ..Options::default() };
        let is_named = |said: &str| said.contains(told) && proxy.log().contains(logged);
        assert_fails(&mut Driver::spawn(client), bootstrap, &options, &topic, is_named);
    }
    assert!(proxy.metrics().sum("kdedup_connection_failures_total", &[]) >= 5.0);
    assert!(secured.cluster.keys(&topic).is_empty());
}

#[test]
fn another_protocol_on_a_port_is_named() {
    let secured = secured();
    let topic = secured.topic_for("ANONYMOUS");
    let (encrypted, plain) =
        (secured.tls_proxy(TLS).started(), secured.proxy(TLS, "", &secured.trust()).started());

    assert!(Connection::open(&encrypted.bootstrap()).metadata(&[]).is_err());
    encrypted.wait_for_log("sent plaintext to a TLS port");
    assert_fails(
        &mut Driver::spawn(Client::FranzGo),
        &plain.bootstrap(),
        &secured.tls_options(),
        &topic,
        |_| plain.log().contains("client sent TLS where plaintext was expected"),
    );
    for proxy in [encrypted, plain] {
        let mut browser = Connection::open(&proxy.bootstrap());
        browser.stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: kdedup\r\n\r\n").unwrap();
        browser.assert_closed();
        proxy.wait_for_log("client sent HTTP");
    }
}

#[test]
fn a_handshake_has_a_time_limit() {
    let secured = secured();
    let settings = format!("{}\n[limits]\nhandshake_timeout = \"300ms\"", secured.trust());
    let proxy = secured.proxy(TLS, &format!("tls = {{ {} }}", secured.identity.toml()), &settings).started();
    for start in [&[][..], &[0x16, 3, 1, 2]] {
        let mut client = Connection::open(&proxy.bootstrap());
        client.stream.write_all(start).unwrap();
        client.assert_closed();
    }
    wait_until("both to be counted", || proxy.limit_count("handshake_timeout") == 2);
}
