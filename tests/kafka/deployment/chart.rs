//! The Helm chart, on a real kube-apiserver. No pod runs: kdedup is started here, on the files and with the
//! arguments that a pod would get.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::driver::{Client, Driver, Options, Tls};
use crate::support::pki::Authority;
use crate::support::ports::Ports;
use crate::support::process::{self, Process, checkout};
use crate::support::proxy::Proxy;
use crate::support::retry;
use crate::support::valkey::Servers;

struct Kubernetes {
    dir: PathBuf,
    _servers: [Process; 2],
    _ports: Ports,
}

fn program(name: &str) -> Command {
    process::command(process::tool("kubernetes").join("env/bin").join(name))
}

/// A command of Helm's that ends in the chart.
fn helm(dir: &Path, args: &[&str], values: &Value) -> Command {
    fs::write(dir.join("values.json"), values.to_string()).unwrap();
    let mut helm = program("helm");
    helm.env("HOME", dir).env("KUBECONFIG", dir.join("kubeconfig"));
    helm.args(args).arg(checkout("packaging/helm/kdedup")).arg("--values").arg(dir.join("values.json"));
    helm
}

impl Kubernetes {
    fn start() -> Self {
        let (dir, ports, authority) = (process::scratch("kubernetes"), Ports::reserve(), Authority::new());
        let [clients, peers] = [0, 1].map(|index| format!("http://{}", ports.address(index)));
        let mut etcd = program("etcd");
        etcd.current_dir(&dir).args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        etcd.args(["--listen-peer-urls", &peers, "--unsafe-no-fsync"]);

        let issued = authority.issue("kubernetes", &["127.0.0.1"]);
        let [cert, key] = [&issued.cert, &issued.key].map(|path| path.to_str().unwrap());
        fs::write(dir.join("tokens"), "token,admin,1,system:masters\n").unwrap();
        let mut server = program("kube-apiserver");
        server.current_dir(&dir).args([
            "--etcd-servers",
            &clients,
            "--token-auth-file",
            "tokens",
            "--cert-dir",
            ".",
        ]);
        server.args(["--bind-address", "127.0.0.1", "--secure-port", &ports.port(2).to_string()]);
        server.args(["--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none"]);
        server.args([
            "--tls-cert-file",
            cert,
            "--tls-private-key-file",
            key,
            "--service-account-issuer",
            "test",
        ]);
        server.args(["--service-account-key-file", cert, "--service-account-signing-key-file", key]);
        let cluster = json!({ "server": format!("https://{}", ports.address(2)), "certificate-authority": authority.ca });
        let config = json!({
            "current-context": "test",
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "admin", "user": { "token": "token" } }],
        });
        fs::write(dir.join("kubeconfig"), config.to_string()).unwrap();

        let servers = [(etcd, "etcd.log"), (server, "apiserver.log")]
            .map(|(it, log)| Process::spawn(it, &dir.join(log)));
        let this = Self { dir, _servers: servers, _ports: ports };
        // A workload that breaks this profile then gets a warning.
        let label = ["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"];
        retry("the API server", || {
            this.kubectl(&label).output().ok().filter(|it| it.status.success()).ok_or("no answer")
        });
        this.define("ServiceMonitor");
        this.define("PrometheusRule");
        this
    }

    fn kubectl(&self, args: &[&str]) -> Command {
        let mut kubectl = program("kubectl");
        kubectl.current_dir(&self.dir).env("HOME", &self.dir).args(["--kubeconfig", "kubeconfig"]).args(args);
        kubectl
    }

    /// One of the Prometheus Operator's kinds, with no schema.
    fn define(&self, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.monitoring.coreos.com") },
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
            },
        });
        fs::write(self.dir.join("definition.json"), definition.to_string()).unwrap();
        process::run(&mut self.kubectl(&["create", "-f", "definition.json"]));
        retry(kind, || {
            self.kubectl(&["get", &plural]).output().ok().filter(|it| it.status.success()).ok_or("unknown")
        });
    }

    fn install(&self, release: &str, values: &Value) {
        process::run(&mut helm(&self.dir, &["lint", "--strict"], values));
        let output = helm(&self.dir, &["upgrade", "--install", release], values).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !said.to_lowercase().contains("warning"), "{said}");
    }

    fn get(&self, kind: &str, name: &str) -> Value {
        serde_json::from_str(&process::run(&mut self.kubectl(&["get", "-o", "json", kind, name]))).unwrap()
    }

    fn pod(&self, name: &str) -> Value {
        self.get("statefulset", name)["spec"]["template"].clone()
    }

    /// Mounts the pod's volumes below the proxy's folder. Each of its Secrets has these files.
    fn mount(&self, name: &str, proxy: &Proxy, secret: &[(&str, Vec<u8>)]) {
        let pod = &self.pod(name)["spec"];
        for mount in pod["containers"][0]["volumeMounts"].as_array().unwrap() {
            let place = proxy.dir.join(&mount["mountPath"].as_str().unwrap()[1..]);
            let volume =
                pod["volumes"].as_array().unwrap().iter().find(|volume| volume["name"] == mount["name"]);
            if let Some(map) = volume.and_then(|volume| volume["configMap"]["name"].as_str()) {
                let text = self.get("configmap", map)["data"]["kdedup.toml"].as_str().unwrap().into();
                project(&place, &[("kdedup.toml", text)]);
            } else if volume.is_some_and(|volume| volume["secret"].is_object()) {
                project(&place, secret);
            }
        }
    }

    fn run(&self, name: &str, mut proxy: Proxy) -> Proxy {
        let container = &self.pod(name)["spec"]["containers"][0];
        let args = container["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
        proxy.args =
            args.skip_while(|&arg| arg == "run").map(|arg| arg.trim_start_matches('/').to_owned()).collect();
        proxy.spawn();
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            proxy.wait_for_route(container[probe]["httpGet"]["path"].as_str().unwrap());
        }
        proxy
    }
}

/// As the kubelet does it: the files are links, through one link that is replaced.
fn project(place: &Path, files: &[(&str, Vec<u8>)]) {
    let version = crate::support::unique("..version");
    fs::create_dir_all(place.join(&version)).unwrap();
    for (name, contents) in files {
        fs::write(place.join(&version).join(name), contents).unwrap();
        if !place.join(name).is_symlink() {
            std::os::unix::fs::symlink(format!("..data/{name}"), place.join(name)).unwrap();
        }
    }
    std::os::unix::fs::symlink(version, place.join("..next")).unwrap();
    fs::rename(place.join("..next"), place.join("..data")).unwrap();
}

/// On loopback, and on ports that are this test's.
fn values_for(proxy: &Proxy, topic: &str) -> Value {
    let (port, admin_port) = (proxy.ports.first, proxy.ports.port(Ports::COUNT - 1));
    json!({
        "upstream": Cluster::shared().bootstrap(),
        "rules": [{ "topics": [topic], "window": "1h" }],
        "listen": { "port": port, "advertise": "127.0.0.1" },
        "admin": { "port": admin_port },
        "settings": {
            "listen": { "address": proxy.bootstrap() },
            "admin": { "address": proxy.admin() },
            "limits": { "connections": 1_000_000 },
        },
    })
}

#[test]
fn the_chart_installs_and_kdedup_runs_on_what_it_renders() {
    let kubernetes = Kubernetes::start();
    upstream_alone_gives_one_proxy_with_a_volume(&kubernetes);
    rules_and_certificates_change_without_a_restart(&kubernetes);
    replicas_share_valkey(&kubernetes);
}

fn upstream_alone_gives_one_proxy_with_a_volume(kubernetes: &Kubernetes) {
    kubernetes.install("kdedup", &json!({ "upstream": ["kafka-1:9092", "kafka-2:9092"] }));
    let set = &kubernetes.get("statefulset", "kdedup")["spec"];
    assert_eq!(
        (&set["replicas"], &set["volumeClaimTemplates"][0]["metadata"]["name"]),
        (&json!(1), &json!("state"))
    );
    assert_eq!(set["template"]["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(kubernetes.get("poddisruptionbudget", "kdedup")["spec"]["maxUnavailable"], 1);
    let settings = kubernetes.get("configmap", "kdedup")["data"]["kdedup.toml"].clone();
    for line in [r#"listen.address = "0.0.0.0:19092""#, r#"listen.advertise = "kdedup.default.svc""#] {
        assert!(settings.as_str().unwrap().contains(line), "{settings}");
    }

    let ports = |listen: Value| {
        kubernetes.install("kdedup", &json!({ "upstream": "kafka:9092", "listen": listen }));
        let ports = kubernetes.get("service", "kdedup")["spec"]["ports"].clone();
        Vec::from_iter(
            ports
                .as_array()
                .unwrap()
                .iter()
                .map(|it| format!("{}={}", it["name"].as_str().unwrap(), it["targetPort"])),
        )
    };
    assert_eq!(
        ports(json!({ "nodes": ["1-2", 1_000_001] })),
        ["bootstrap=19092", "broker-1=19093", "broker-2=19094", "broker-1000001=19095"]
    );
    assert_eq!(ports(json!({ "sni": "b{node}.example.com", "tlsSecret": "tls" })), ["bootstrap=19092"]);
}

fn rules_and_certificates_change_without_a_restart(kubernetes: &Kubernetes) {
    let (cluster, proxy) = (Cluster::shared(), Proxy::unconfigured());
    let topic = cluster.topic("chart", 1);
    let mut values = values_for(&proxy, &topic.name);
    values["listen"]["tlsSecret"] = json!("certificate");
    values["rules"][0]["action"] = json!("observe");
    let renew = |proxy: &Proxy, values: &Value| {
        let authority = Authority::new();
        let issued = authority.issue("proxy", &["127.0.0.1"]);
        kubernetes.install("one", values);
        let files = [("tls.crt", fs::read(issued.cert).unwrap()), ("tls.key", fs::read(issued.key).unwrap())];
        kubernetes.mount("one-kdedup", proxy, &files);
        Options { tls: Some(Tls { ca: authority.ca, identity: None }), ..Options::idempotent() }
    };
    let options = renew(&proxy, &values);
    let (proxy, pod) = (kubernetes.run("one-kdedup", proxy), kubernetes.pod("one-kdedup"));
    Driver::producer(Client::FranzGo, &proxy.bootstrap(), &options).produce(&topic, ["a", "a"]);

    values["rules"][0]["action"] = json!("drop");
    for (reloads, key) in [(1, "b"), (2, "c")] {
        let options = renew(&proxy, &values);
        // The second time, the settings' file is replaced by an equal one.
        crate::support::wait_until("the reload", || {
            proxy.status()["reloads"]["applied"].as_u64() >= Some(reloads)
        });
        Driver::producer(Client::FranzGo, &proxy.bootstrap(), &options).produce(&topic, [key, key]);
    }
    assert_eq!(cluster.keys(&topic), ["a", "a", "b", "c"]);
    assert_eq!(kubernetes.pod("one-kdedup"), pod);
    values["settings"]["state"] = json!({ "memory": "2GiB" });
    kubernetes.install("one", &values);
    assert_ne!(kubernetes.pod("one-kdedup"), pod);
}

fn replicas_share_valkey(kubernetes: &Kubernetes) {
    let (cluster, proxy, servers) = (Cluster::shared(), Proxy::unconfigured(), Servers::single());
    servers.call::<()>(0, &["ACL", "SETUSER", "kdedup", "on", ">hunter2", "~kdedup1:*", "+@all"]);
    let topic = cluster.topic("chart", 1);
    let mut values = values_for(&proxy, &topic.name);
    values["replicas"] = json!(3);
    values["valkey"] = json!({ "url": servers.url().replace("//", "//kdedup@"), "passwordSecret": "valkey" });
    (values["serviceMonitor"], values["alerts"]) = (json!({ "enabled": true }), json!({ "enabled": true }));
    kubernetes.install("three", &values);
    assert!(kubernetes.get("statefulset", "three-kdedup")["spec"]["volumeClaimTemplates"].is_null());
    assert_eq!(kubernetes.get("servicemonitor", "three-kdedup")["spec"]["endpoints"][0]["port"], "admin");
    let rules = kubernetes.dir.join("rules.json");
    fs::write(&rules, kubernetes.get("prometheusrule", "three-kdedup")["spec"].to_string()).unwrap();
    assert!(
        !process::run(process::command("promtool").args(["check", "rules"]).arg(rules)).contains(" 0 rules")
    );

    kubernetes.mount("three-kdedup", &proxy, &[("password", b"hunter2".into())]);
    let proxy = kubernetes.run("three-kdedup", proxy);
    Driver::producer(Client::FranzGo, &proxy.bootstrap(), &Options::idempotent())
        .produce(&topic, ["a", "b", "a"]);
    assert_eq!(cluster.keys(&topic), ["a", "b"]);
    assert_eq!(proxy.status()["replicas"].as_array().unwrap().len(), 1);
}

#[test]
fn wrong_values_are_named() {
    let dir = process::scratch("values");
    for (values, cause) in [
        (json!({}), "set upstream"),
        (json!({ "upstream": "k:1", "replicas": 2 }), "more than one replica needs valkey.url"),
        (
            json!({ "upstream": "k:1", "valkey": { "url": "redis://:hunter2@store" } }),
            "valkey.passwordSecret",
        ),
        (json!({ "upstream": "k:1", "listen": { "sni": "b{node}.example.com" } }), "needs listen.tlsSecret"),
        (json!({ "upstream": "k:1", "rules": [{ "topics": ["t"], "action": "delete" }] }), "action"),
        (json!({ "upstream": "k:1", "replica": 2 }), "replica"),
    ] {
        let output = helm(&dir, &["template"], &values).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{values}: {said}");
    }
}
