//! Three replicas behind HAProxy. Each has a loopback address of its own, and all the same ports.

use super::admin::Topic;
use super::ports::Ports;
use super::process::Process;
use super::proxy::Proxy;
use super::raw::Connection;
use super::valkey::balance;

const HOSTS: [&str; 3] = ["127.0.0.11", "127.0.0.12", "127.0.0.13"];

pub struct Fleet {
    pub replicas: Vec<Proxy>,
    _balancer: Process,
    ports: Ports,
}

impl Fleet {
    /// `config` is each replica's settings file.
    pub fn start(upstream: &str, store_url: &str, config: &str) -> Self {
        let ports = Ports::reserve();
        let replica = |host| {
            let (proxy, listen) = (Proxy::unconfigured(), format!("{host}:{}", ports.first));
            let admin = proxy.admin();
            let addresses = ["--listen", &listen, "--advertise", "127.0.0.1", "--admin", &admin];
            proxy.args(&addresses).args(&["--upstream", upstream, "--valkey", store_url]).config(config)
        };
        let mut replicas: Vec<_> = HOSTS.into_iter().map(replica).collect();
        replicas.iter_mut().for_each(Proxy::spawn);
        replicas.iter_mut().for_each(|replica| replica.wait_for_route("/readyz"));
        Self { replicas, _balancer: balance("127.0.0.1", ports.first..=ports.port(7), &HOSTS), ports }
    }

    pub fn bootstrap(&self) -> String {
        self.ports.address(0)
    }

    /// A raw connection through one replica, to the broker that first led partition 0.
    pub fn connect(&self, replica: usize) -> Connection {
        Connection::open(&format!("{}:{}", HOSTS[replica], self.ports.port(2)))
    }

    /// A counter of one topic, summed over the replicas.
    pub fn sum(&self, name: &str, topic: &Topic, label: (&str, &str)) -> u64 {
        let labels = [("topic", topic.name.as_str()), label];
        self.replicas.iter().map(|replica| replica.metrics().sum(name, &labels) as u64).sum()
    }

    #[track_caller]
    pub fn wait_until_warm(&self, topic: &Topic) {
        for replica in &self.replicas {
            replica.wait_until_warm(topic);
        }
    }
}
