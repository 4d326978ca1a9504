//! The proxy's own OAUTHBEARER login, at brokers that take unsigned tokens and end each session after seconds.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};

use super::log_access::topic_with_a_record;
use super::{READ, SECURE, secured};
use crate::support::admin::Topic;
use crate::support::proxy::Proxy;
use crate::support::raw::{Batch, Connection, now_ms};
use crate::support::wait_until;

const LIFETIME_SECONDS: i64 = 8;

fn token(lifetime_seconds: i64) -> String {
    let now = now_ms() / 1000;
    let claims =
        serde_json::json!({ "sub": "alice", "iat": now - 60, "exp": now + lifetime_seconds }).to_string();
    format!(
        "{}.{}.",
        BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#),
        BASE64_URL_SAFE_NO_PAD.encode(claims)
    )
}

/// Returns its URL, and how many tokens it has issued. It takes the secret `s3c/ret` of the client `kdedup`.
fn token_endpoint() -> (String, Arc<AtomicUsize>) {
    let (listener, issued) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (url, count) = (format!("http://{}/token", listener.local_addr().unwrap()), issued.clone());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().map(BufReader::new) {
            let head: Vec<_> =
                socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut form = String::new();
            socket.by_ref().take(length.unwrap_or(0)).read_to_string(&mut form).ok();
            let login = format!("authorization: Basic {}", BASE64_STANDARD.encode("kdedup:s3c%2Fret"));
            let (status, body) = match head.contains(&login)
                && form == "grant_type=client_credentials&scope=kafka"
            {
                true => (
                    200,
                    serde_json::json!({ "access_token": token(LIFETIME_SECONDS), "expires_in": LIFETIME_SECONDS }),
                ),
                false => (401, serde_json::json!({ "error": "invalid_client" })),
            };
            count.fetch_add(usize::from(status == 200), Relaxed);
            write!(socket.get_mut(), "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{body}").ok();
        }
    });
    (url, issued)
}

fn proxy(login: &str, secret: &str) -> (Proxy, Topic) {
    let (secured, topic) = (secured(), topic_with_a_record());
    secured.allow("alice", READ, &topic);
    let settings =
        format!("[upstream]\n{}\nsasl = {{ mechanism = \"OAUTHBEARER\", {login} }}", secured.trust());
    let proxy =
        Proxy::to(&secured.cluster.bootstrap_of(SECURE)).args(&["--topic", &topic.name]).config(&settings);
    std::fs::write(proxy.dir.join("secret"), format!("{secret}\n")).unwrap();
    (proxy, topic)
}

fn scan_error(proxy: &Proxy, topic: &Topic) -> String {
    let upstream = secured().cluster.bootstrap_of(SECURE);
    let scan = proxy.cli(&["scan", "-c", "kdedup.toml", "--upstream", &upstream, "--topic", &topic.name]);
    assert_eq!(scan.status.code(), Some(1), "{scan:?}");
    String::from_utf8(scan.stderr).unwrap()
}

fn assert_follows(proxy: &Proxy, topic: &Topic) {
    let mut leader = Connection::to_leader(&secured().cluster.bootstrap(), topic, 1);
    assert_eq!(leader.produce(topic, 1, &Batch::keys(["later"])).error_code, 0);
    wait_until("both records to be learnt", || proxy.metrics().sum("kdedup_window_keys", &[]) == 2.0);
}

#[test]
fn client_credentials_give_tokens_that_are_renewed() {
    let (url, issued) = token_endpoint();
    let login = format!(
        r#"token_url = {url:?}, client_id = "kdedup", client_secret_file = "secret", scope = "kafka", extensions = ["logicalCluster=lkc-1"]"#
    );
    let (mut proxy, topic) = proxy(&login, "wrong-secret");
    let said = scan_error(&proxy, &topic);
    assert!(said.contains("invalid_client") && !said.contains("wrong-secret"), "{said}");

    std::fs::write(proxy.dir.join("secret"), "s3c/ret").unwrap();
    proxy.start();
    // Each is asked for at half the life of the one before, so the first has expired by the fourth.
    wait_until("four tokens", || issued.load(Relaxed) >= 4);
    assert_follows(&proxy, &topic);
}

#[test]
fn a_token_file_is_read_again_for_each_login() {
    let expired = token(-10);
    let (mut proxy, topic) = proxy(r#"token_file = "secret""#, &expired);
    let said = scan_error(&proxy, &topic);
    assert!(said.contains("invalid_token") && !said.contains(&expired), "{said}");

    let (file, ends_at) = (proxy.dir.join("secret"), now_ms() + (LIFETIME_SECONDS + 1) * 1000);
    std::fs::write(&file, token(LIFETIME_SECONDS)).unwrap();
    proxy.start();
    std::fs::write(proxy.dir.join("next"), token(3600)).unwrap();
    std::fs::rename(proxy.dir.join("next"), file).unwrap();
    wait_until("the first token to expire", || now_ms() > ends_at);
    assert_follows(&proxy, &topic);
}
