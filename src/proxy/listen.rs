//! Where clients find the proxy, and each broker through it.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::cluster::Address;
use crate::cluster::tls::ListenTls;

const NODE: &str = "{node}";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    /// The bootstrap address.
    address: Address,
    /// The bootstrap address as clients see it, which differs behind a load balancer or NAT.
    advertised: Address,
    routing: Routing,
    tls: Option<ListenTls>,
    has_proxy_protocol: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Routing {
    /// These ids take the ports after the bootstrap port, in order.
    Ports(Vec<NodeRange>),
    /// A broker's id goes between these parts of a host name.
    Names { before: String, after: String },
}

/// Broker ids, such as `1-3` or `7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRange(RangeInclusive<i32>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct ListenError {
    /// The key under `[listen]` to point at.
    pub key: &'static str,
    pub problem: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("broker {0} fits no port; add its id to listen.nodes, or serve every broker on one with listen.sni")]
pub struct NoPort(pub i32);

impl Listen {
    /// `advertise` is a host, with a port if clients reach the bootstrap port under another number.
    pub fn new(
        address: Address,
        advertise: Option<&str>,
        nodes: Vec<NodeRange>,
        sni: Option<&str>,
        tls: Option<ListenTls>,
    ) -> Result<Self, ListenError> {
        let wrong = |key| move |problem: String| ListenError { key, problem };
        if address.port == 0 {
            return Err(wrong("address")("brokers' ports follow the listen port, so it cannot be 0".into()));
        }
        let advertised = match advertise.map(Address::split) {
            Some(Ok((host, port))) => Address::new(host, port.unwrap_or(address.port)),
            Some(Err(error)) => return Err(wrong("advertise")(error.to_string())),
            None => address.clone(),
        };
        if (advertised.is_wildcard() && sni.is_none()) || advertised.port == 0 {
            let problem = format!("clients cannot dial {advertised}; name this host with --advertise");
            return Err(wrong(if advertise.is_some() { "advertise" } else { "address" })(problem));
        }
        let routing = match sni {
            Some(_) if tls.is_none() => Err(wrong("sni")("listen.sni needs listen.tls".into())),
            Some(_) if !nodes.is_empty() => {
                Err(wrong("sni")("set listen.sni or listen.nodes, not both".into()))
            }
            Some(pattern) => Routing::names(pattern).map_err(wrong("sni")),
            None => {
                Routing::ports(nodes, u16::MAX - address.port.max(advertised.port)).map_err(wrong("nodes"))
            }
        }?;
        Ok(Self { address, advertised, routing, tls, has_proxy_protocol: false })
    }

    #[must_use]
    pub fn with_proxy_protocol(self, has_proxy_protocol: bool) -> Self {
        Self { has_proxy_protocol, ..self }
    }

    /// Whether every connection begins with a balancer's header.
    pub fn has_proxy_protocol(&self) -> bool {
        self.has_proxy_protocol
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn tls(&self) -> Option<&ListenTls> {
        self.tls.as_ref()
    }

    /// Whether the two differ in nothing but their certificates, which a reload can change.
    pub fn has_same_addresses(&self, other: &Self) -> bool {
        (&self.address, &self.advertised, &self.routing, self.tls.is_some(), self.has_proxy_protocol)
            == (
                &other.address,
                &other.advertised,
                &other.routing,
                other.tls.is_some(),
                other.has_proxy_protocol,
            )
    }

    /// What clients are told in place of this broker's address.
    pub fn advertised(&self, node: i32) -> Result<Address, NoPort> {
        match &self.routing {
            Routing::Names { before, after } if node >= 0 => {
                Ok(Address::new(format!("{before}{node}{after}"), self.advertised.port))
            }
            _ => Ok(Address::new(&self.advertised.host, self.advertised.port + self.distance(node)?)),
        }
    }

    /// The port on which this broker is served.
    pub fn port(&self, node: i32) -> Result<u16, NoPort> {
        Ok(self.address.port + self.distance(node)?)
    }

    /// The broker that a client means by this TLS server name. Any other name is for bootstrapping.
    pub fn node_named(&self, name: &str) -> Option<i32> {
        let Routing::Names { before, after } = &self.routing else { return None };
        let name = name.to_ascii_lowercase();
        let id = name.trim_end_matches('.').strip_prefix(before)?.strip_suffix(after)?;
        id.parse().ok().filter(|&node| node >= 0)
    }

    /// The ids that have a port, if they are few enough to be served before the cluster has named them.
    pub fn listed_nodes(&self) -> Vec<i32> {
        match &self.routing {
            Routing::Ports(ranges) if ranges.iter().map(NodeRange::len).sum::<i64>() <= 256 => {
                ranges.iter().flat_map(|range| range.0.clone()).collect()
            }
            _ => Vec::new(),
        }
    }

    fn distance(&self, node: i32) -> Result<u16, NoPort> {
        let ranges = match &self.routing {
            Routing::Ports(ranges) => ranges,
            Routing::Names { .. } => return if node >= 0 { Ok(0) } else { Err(NoPort(node)) },
        };
        let mut ids_before = 0;
        for range in ranges {
            if range.0.contains(&node) {
                let distance = 1 + ids_before + i64::from(node - range.0.start());
                return u16::try_from(distance).map_err(|_| NoPort(node));
            }
            ids_before += range.len();
        }
        Err(NoPort(node))
    }
}

impl Routing {
    fn ports(nodes: Vec<NodeRange>, ports_left: u16) -> Result<Self, String> {
        if nodes.is_empty() {
            return Ok(Self::Ports(vec![NodeRange(0..=i32::from(ports_left) - 1)]));
        }
        for (index, range) in nodes.iter().enumerate() {
            let overlaps =
                |other: &&NodeRange| other.0.start() <= range.0.end() && range.0.start() <= other.0.end();
            if let Some(other) = nodes[..index].iter().find(overlaps) {
                return Err(format!("the ranges {other} and {range} overlap"));
            }
        }
        match nodes.iter().map(NodeRange::len).sum::<i64>() {
            ids if ids > ports_left.into() => {
                Err(format!("{ids} broker ids do not fit in the {ports_left} ports after the listen port"))
            }
            _ => Ok(Self::Ports(nodes)),
        }
    }

    fn names(pattern: &str) -> Result<Self, String> {
        let pattern = pattern.trim().trim_end_matches('.').to_ascii_lowercase();
        let example = pattern.replacen(NODE, "1", 1);
        let is_name = rustls::pki_types::DnsName::try_from(example.as_str()).is_ok();
        match pattern.split_once(NODE) {
            Some((before, after)) if is_name => {
                Ok(Self::Names { before: before.into(), after: after.into() })
            }
            _ => Err(format!("expected a host name with one {NODE} and no port, as in b{NODE}.example.com")),
        }
    }
}

impl NodeRange {
    fn len(&self) -> i64 {
        i64::from(*self.0.end()) - i64::from(*self.0.start()) + 1
    }
}

impl FromStr for NodeRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(format!("{text:?} is not a broker id or a rising range of them, such as \"1-3\"")),
        }
    }
}

impl fmt::Display for NodeRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.start(), self.0.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::tls::KeyPairFiles;

    fn listen(
        address: &str,
        advertise: Option<&str>,
        nodes: &[&str],
        sni: Option<&str>,
    ) -> Result<Listen, ListenError> {
        let identity = KeyPairFiles { cert: "cert".into(), key: "key".into() };
        let nodes = nodes.iter().map(|range| range.parse().unwrap()).collect();
        let tls = Some(ListenTls { identity, client_ca: None });
        Listen::new(address.parse().unwrap(), advertise, nodes, sni, tls)
    }

    #[test]
    fn a_broker_is_served_on_the_port_plus_one_plus_its_id() {
        let listen = listen("[::1]:19092", None, &[], None).unwrap();
        assert_eq!(listen.advertised(0), Ok(Address::new("::1", 19093)));
        assert_eq!(listen.port(46442), Ok(65535));
        for node in [-1, 46443, 100_001, i32::MAX] {
            assert_eq!(listen.advertised(node), Err(NoPort(node)));
        }
    }

    #[test]
    fn ranges_take_consecutive_ports_also_behind_nat() {
        let listen =
            listen("0.0.0.0:9000", Some("proxy:30000"), &["1-3", "100001 - 100003", "7"], None).unwrap();
        assert_eq!([1, 3, 100_001, 7].map(|node| listen.port(node).unwrap()), [9001, 9003, 9004, 9007]);
        assert_eq!(listen.advertised(100_002), Ok(Address::new("proxy", 30005)));
        assert_eq!(listen.port(4), Err(NoPort(4)));
    }

    #[test]
    fn names_lead_back_to_their_broker() {
        let listen = listen("0.0.0.0:9000", Some("lb:443"), &[], Some("B{node}.example.com")).unwrap();
        assert_eq!(listen.advertised(100_001), Ok(Address::new("b100001.example.com", 443)));
        assert_eq!(listen.port(100_001), Ok(9000));
        assert_eq!(listen.node_named("b100001.Example.com."), Some(100_001));
        assert_eq!(listen.node_named("bootstrap.example.com"), None);
    }

    #[test]
    fn mistakes_name_their_key() {
        for (wrong, key) in [
            (listen("0.0.0.0:1", None, &[], None), "address"),
            (listen("a:0", None, &[], None), "address"),
            (listen("a:1", Some("[::]"), &[], None), "advertise"),
            (listen("a:1", None, &["1-5", "5-6"], None), "nodes"),
            (listen("a:65530", None, &["1-6"], None), "nodes"),
            (listen("a:1", None, &["0-2147483647"], None), "nodes"),
            (listen("a:1", None, &[], Some("example.com")), "sni"),
            (listen("a:1", None, &[], Some("b{node}.example.com:443")), "sni"),
            (listen("a:1", None, &["1"], Some("b{node}.example.com")), "sni"),
        ] {
            assert_eq!(wrong.unwrap_err().key, key);
        }
    }
}
