//! Where the shared store is, as the user gives it.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// `redis[s][+sentinel]://[user[:password]@]host[:port][,host[:port]...][/name][/database]`
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    pub(super) tls: bool,
    pub(super) nodes: Vec<Node>,
    /// The name under which the sentinels know the primary, if `nodes` are sentinels.
    pub(super) service: Option<String>,
    pub(super) database: u16,
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node {
    pub host: String,
    pub port: u16,
}

impl Url {
    pub fn is_tls(&self) -> bool {
        self.tls
    }
}

/// No message repeats the text, which may hold a password.
impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SCHEMES: &str =
            "the URL must start with redis://, rediss://, redis+sentinel:// or rediss+sentinel://";
        let (scheme, rest) = text.split_once("://").ok_or(SCHEMES)?;
        let (protocol, kind) = scheme.split_once('+').unwrap_or((scheme, "cluster"));
        if !["redis", "rediss", "valkey", "valkeys"].contains(&protocol)
            || !["sentinel", "cluster"].contains(&kind)
        {
            return Err(SCHEMES);
        }
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        let mut path = rest.trim_end_matches('/').split('/');
        let port = if kind == "sentinel" { SENTINEL_PORT } else { SERVER_PORT };
        let hosts = path.next().unwrap_or_default().split(',');
        let mut nodes = hosts.map(|host| Node::parse(host, port)).collect::<Result<Vec<_>, _>>()?;
        nodes.sort();
        nodes.dedup();
        let service = match kind {
            "sentinel" => {
                Some(path.next().ok_or("the primary's name must follow the sentinels, as in /mymaster")?)
            }
            _ => None,
        };
        let database = path.next().map_or(Some(0), |number| number.parse().ok());
        let database =
            database.filter(|_| path.next().is_none()).ok_or("only a database number may end the URL")?;
        let decoded = |text: &str| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok((!text.is_empty()).then(|| text.into_owned())),
            Err(_) => Err("the URL's user name or password is not UTF-8"),
        };
        Ok(Self {
            tls: ["rediss", "valkeys"].contains(&protocol),
            nodes,
            service: service.map(str::to_owned),
            database,
            username: decoded(username)?,
            password: decoded(password)?,
        })
    }
}

impl Node {
    fn parse(text: &str, default_port: u16) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected host or host:port in the URL, with an IPv6 address in brackets";
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port > 0).ok_or(EXPECTED)?),
            None => (text, default_port),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let allowed =
            |c: char| c.is_ascii_alphanumeric() || "-._".contains(c) || (c == ':' && bracketed.is_some());
        let host = bracketed.unwrap_or(host);
        (!host.is_empty() && host.chars().all(allowed))
            .then(|| Self { host: host.into(), port })
            .ok_or(EXPECTED)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host.escape_debug(), self.port),
            false => write!(f, "{}:{}", self.host.escape_debug(), self.port),
        }
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Url").field("nodes", &self.nodes).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let url: Url = "rediss+sentinel://app:p%40ss@b,a:1,[::1]/primary/3".parse().unwrap();
        let nodes: Vec<_> = url.nodes.iter().map(Node::to_string).collect();
        assert_eq!(nodes, ["[::1]:26379", "a:1", "b:26379"]);
        assert_eq!((url.tls, url.service.as_deref(), url.database), (true, Some("primary"), 3));
        assert_eq!((url.username.as_deref(), url.password.as_deref()), (Some("app"), Some("p@ss")));
        assert!(!format!("{url:?}").contains("p@ss"));

        let url: Url = "valkey://store/".parse().unwrap();
        assert_eq!((url.tls, url.nodes[0].port, url.service, url.password), (false, 6379, None, None));
    }

    #[test]
    fn mistakes_are_turned_down() {
        for text in [
            "store:6379",
            "http://store",
            "redis+ring://store",
            "redis://",
            "redis://store:0",
            "redis://store:http",
            "redis://a,,b",
            "redis://::1",
            "redis://store/name",
            "redis://store/1/2",
            "redis://store?db=1",
            "redis+sentinel://a,b,c",
        ] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }
}
