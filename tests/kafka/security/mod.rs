//! The proxy in front of a cluster with TLS, SASL and an authorizer.

mod authorization;
mod bearer;
mod log_access;
mod network;
mod pem;
mod sasl;
mod tls;

use std::sync::LazyLock;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};

use crate::support::admin::Topic;
use crate::support::cluster::Cluster;
use crate::support::driver::{Driver, Options, Sasl, Tls};
use crate::support::pki::{Authority, Issued};
use crate::support::proxy::Proxy;
use crate::support::raw::{Connection, text};
use crate::support::{retry, wait_until};

/// The listeners: TLS, TLS with client certificates, SASL in plaintext, and SASL over TLS with short sessions.
const TLS: &str = "TLS";
const MUTUAL: &str = "MUTUAL";
const LOGIN: &str = "LOGIN";
const SECURE: &str = "SECURE";

const SESSION_MS: u64 = 4000;
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];
/// Every user has it.
const PASSWORD: &str = "s3cret-word";

const READ: i8 = 3;
const WRITE: i8 = 4;
const DESCRIBE: i8 = 8;

struct Secured {
    cluster: Cluster,
    authority: Authority,
    /// For the proxy on both legs. Brokers know it as the user `CN=kdedup`.
    identity: Issued,
}

fn secured() -> &'static Secured {
    static SECURED: LazyLock<Secured> = LazyLock::new(Secured::start);
    &SECURED
}

impl Secured {
    fn start() -> Self {
        let authority = Authority::new();
        let users = ["alice", "mallory", "hasty"].map(|user| format!("user_{user}=\"{PASSWORD}\"")).join(" ");
        let modules = [
            format!("plain.PlainLoginModule required {users}"),
            "scram.ScramLoginModule required".to_owned(),
            "scram.ScramLoginModule required".to_owned(),
            "oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\"".to_owned(),
        ];
        let mut properties = vec![
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer".to_owned(),
            "super.users=User:ANONYMOUS".to_owned(),
            format!("sasl.enabled.mechanisms={}", MECHANISMS.join(",")),
            "ssl.keystore.type=PEM\nssl.truststore.type=PEM".to_owned(),
            format!("ssl.keystore.location={}", authority.issue("broker", &["localhost"]).both.display()),
            format!("ssl.truststore.location={}", authority.ca.display()),
            "listener.name.mutual.ssl.client.auth=required".to_owned(),
        ];
        for (mechanism, module) in MECHANISMS.map(str::to_lowercase).iter().zip(modules) {
            let jaas = format!("{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{module};");
            properties.push(format!("listener.name.login.{jaas}\nlistener.name.secure.{jaas}"));
            properties
                .push(format!("listener.name.secure.{mechanism}.connections.max.reauth.ms={SESSION_MS}"));
        }
        let scram = |bits| format!("SCRAM-SHA-{bits}=[name=alice,password={PASSWORD}]");
        let cluster = Cluster::with_nodes(2)
            .listener(TLS, "SSL", "localhost")
            .listener(MUTUAL, "SSL", "localhost")
            .listener(LOGIN, "SASL_PLAINTEXT", "127.0.0.1")
            .listener(SECURE, "SASL_SSL", "localhost")
            .properties(&properties.join("\n"))
            .format_args(&["--add-scram", &scram(256), "--add-scram", &scram(512)])
            .start();
        let identity = authority.issue("kdedup", &["127.0.0.1", "*.kafka.test"]);
        Self { cluster, authority, identity }
    }

    /// A topic with a partition on each broker, which this user may write.
    fn topic_for(&self, user: &str) -> Topic {
        let topic = self.cluster.topic("secured", 2);
        self.allow(user, WRITE, &topic);
        topic
    }

    /// Not yet started. `listen` and `upstream` are further lines of those tables.
    fn proxy(&self, listener: &str, listen: &str, upstream: &str) -> Proxy {
        let settings = format!("[listen]\n{listen}\n[upstream]\n{upstream}");
        Proxy::to(&self.cluster.bootstrap_of(listener)).args(&["--topic", "secured-*"]).config(&settings)
    }

    /// With TLS on both legs, and no credentials of its own.
    fn tls_proxy(&self, listener: &str) -> Proxy {
        self.proxy(listener, &format!("tls = {{ {} }}", self.identity.toml()), &self.trust())
    }

    fn trust(&self) -> String {
        format!("tls = {{ ca = {:?} }}", self.authority.ca)
    }

    fn tls_options(&self) -> Options {
        Options { tls: Some(Tls { ca: self.authority.ca.clone(), identity: None }), ..Options::idempotent() }
    }

    fn sasl_options(&self, mechanism: &'static str, password: &str) -> Options {
        let sasl = Sasl { mechanism, username: "alice".into(), password: password.into() };
        Options { sasl: Some(sasl), ..self.tls_options() }
    }

    fn allow(&self, user: &str, operation: i8, topic: &Topic) {
        self.allow_on(user, operation, Acl::TOPIC, &topic.name);
    }

    fn allow_on(&self, user: &str, operation: i8, resource_type: i8, name: &str) {
        let acl = AclCreation::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(name))
            .with_resource_pattern_type(Acl::LITERAL)
            .with_principal(text(&format!("User:{user}")))
            .with_host(text("*"))
            .with_operation(operation)
            .with_permission_type(Acl::ALLOW);
        let created =
            self.cluster.connect(1).unwrap().call(3, &CreateAclsRequest::default().with_creations(vec![acl]));
        assert_eq!(created.results[0].error_code, 0, "{created:?}");
        self.wait_for_acl(user, operation, name, true);
    }

    /// Returns once every broker enforces it.
    fn revoke(&self, user: &str, operation: i8, name: &str) {
        let filter = DeleteAclsFilter::default()
            .with_resource_type_filter(Acl::ANY)
            .with_resource_name_filter(Some(text(name)))
            .with_principal_filter(Some(text(&format!("User:{user}"))))
            .with_host_filter(None)
            .with_operation(operation)
            .with_permission_type(Acl::ANY);
        self.cluster.connect(1).unwrap().call(3, &DeleteAclsRequest::default().with_filters(vec![filter]));
        self.wait_for_acl(user, operation, name, false);
    }

    fn wait_for_acl(&self, user: &str, operation: i8, name: &str, present: bool) {
        let query = DescribeAclsRequest::default()
            .with_resource_type_filter(Acl::ANY)
            .with_resource_name_filter(Some(text(name)))
            .with_principal_filter(Some(text(&format!("User:{user}"))))
            .with_host_filter(None)
            .with_operation(operation)
            .with_permission_type(Acl::ANY);
        for node in self.cluster.node_ids() {
            let mut broker = self.cluster.connect(node).unwrap();
            wait_until("the ACL to spread", || broker.call(3, &query).resources.is_empty() != present);
        }
    }

    /// Sends overlapping keys from two lives of a producer, and expects each once in the log.
    #[track_caller]
    fn assert_deduplicates(&self, driver: &mut Driver, bootstrap: &str, options: &Options, user: &str) {
        let topic = self.topic_for(user);
        for keys in [&["a", "b", "a", "c"][..], &["c", "d", "b", "e"]] {
            driver.open(bootstrap, options).unwrap();
            driver.produce(&topic, keys);
        }
        assert_eq!(
            self.sorted_keys(&topic),
            ["a", "b", "c", "d", "e"],
            "{:?} with {options:?}",
            driver.client
        );
    }

    fn sorted_keys(&self, topic: &Topic) -> Vec<String> {
        let mut keys = self.cluster.keys(topic);
        keys.sort();
        keys
    }
}

/// Kafka's codes.
struct Acl;

impl Acl {
    const ANY: i8 = 1;
    const TOPIC: i8 = 2;
    const TRANSACTIONAL_ID: i8 = 5;
    const LITERAL: i8 = 3;
    const ALLOW: i8 = 3;
}

/// A raw connection to broker 1, which leads every topic's partition 0, logged in with PLAIN.
fn connect_as(user: &str, proxy: &Proxy) -> Connection {
    // With no credentials of its own, the proxy first hears of the brokers in a client's Metadata.
    let mut bootstrap = Connection::open(&proxy.bootstrap());
    log_in(&mut bootstrap, user);
    let brokers = bootstrap.metadata(&[]).unwrap().brokers;
    let first = brokers.iter().find(|broker| broker.node_id.0 == 1).unwrap();
    let mut connection = Connection::open(&format!("{}:{}", first.host, first.port));
    log_in(&mut connection, user);
    connection
}

fn log_in(connection: &mut Connection, user: &str) {
    assert_eq!(connection.call(1, &plain_handshake()).error_code, 0);
    let answer =
        connection.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(plain_token(user).into()));
    assert_eq!(answer.error_code, 0, "{answer:?}");
}

fn plain_handshake() -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text("PLAIN"))
}

fn plain_token(user: &str) -> Vec<u8> {
    format!("\0{user}\0{PASSWORD}").into_bytes()
}

/// No record may get through. On a loaded machine a try can time out before its cause shows, so this
/// tries until `is_named`, which is given all that the client said.
#[track_caller]
fn assert_fails(
    driver: &mut Driver,
    bootstrap: &str,
    options: &Options,
    topic: &Topic,
    is_named: impl Fn(&str) -> bool,
) {
    let options = Options { timeout_ms: Some(2000), idempotent: Some(false), ..options.clone() };
    retry("the cause to be named", || {
        driver.open(bootstrap, &options).unwrap();
        driver.send_keys(topic, ["refused"]);
        let said = driver.flush().remove(0).unwrap_err() + &driver.log();
        if is_named(&said) { Ok(()) } else { Err(said) }
    });
}
