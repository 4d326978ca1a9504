//! A real schema registry, which keeps its schemas in memory.

use std::sync::LazyLock;

use super::ports::Ports;
use super::process::{self, Process};
use super::retry;

pub struct Apicurio {
    ports: Ports,
    _server: Process,
}

impl Apicurio {
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Apicurio> = LazyLock::new(Apicurio::start);
        &SHARED
    }

    fn start() -> Self {
        let (ports, mut java) = (Ports::reserve(), process::java(&[]));
        java.args(["-Dquarkus.http.host=127.0.0.1", &format!("-Dquarkus.http.port={}", ports.first), "-jar"]);
        java.arg(process::tool("apicurio").join("registry/runner.jar"));
        let this = Self { _server: Process::spawn(java, &process::scratch("apicurio").join("log")), ports };
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        // Two versions with one text, so that no later schema has equal global and content ids.
        for subject in ["first", "second"] {
            let request = || agent.post(format!("{}/subjects/{subject}/versions", this.url()));
            retry("Apicurio", || request().content_type("application/json").send(r#"{"schema": "\"int\""}"#));
        }
        this
    }

    /// Of Confluent's API.
    pub fn url(&self) -> String {
        format!("http://{}/apis/ccompat/v7", self.ports.address(0))
    }

    pub fn own_url(&self) -> String {
        format!("http://{}/apis/registry/v2", self.ports.address(0))
    }
}
