//! A host and port, as Kafka's users type them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

const KAFKA_PORT: u16 = 9092;

/// Names are kept unresolved, since brokers' addresses change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    /// A DNS name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an address: {reason}")]
pub struct AddressError {
    text: String,
    reason: &'static str,
}

impl AddressError {
    fn new(text: &str, reason: &'static str) -> Self {
        // A URL's user part may hold a password.
        let text = text.rsplit_once('@').map_or(text.to_owned(), |(_, rest)| format!("...@{rest}"));
        Self { text, reason }
    }
}

impl Address {
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port }
    }

    /// A bootstrap list, separated by commas or spaces. The port defaults to 9092.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, AddressError> {
        let entries = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty());
        let list = entries
            .map(|entry| match Self::split(entry)? {
                (_, Some(0)) => Err(AddressError::new(entry, "no broker listens on port 0")),
                (host, port) => Ok(Self::new(host, port.unwrap_or(KAFKA_PORT))),
            })
            .collect::<Result<Vec<_>, _>>()?;
        if list.is_empty() {
            return Err(AddressError::new(text, "expected host:port"));
        }
        Ok(list)
    }

    /// `host` or `host:port`, after an optional listener name such as `PLAINTEXT://`.
    pub fn split(text: &str) -> Result<(String, Option<u16>), AddressError> {
        let invalid = |reason| AddressError::new(text, reason);
        let trimmed = text.trim();
        let rest = trimmed.split_once("://").map_or(trimmed, |(_, rest)| rest).trim_end_matches('/');
        if rest.parse::<Ipv6Addr>().is_ok() {
            // `::1:9092` is a valid address too, but hardly what was meant.
            return match rest.rsplit_once(':') {
                Some((host, port)) if port.len() == 4 && looks_like_host_and_port(host, port) => {
                    Err(invalid("put an IPv6 address in brackets, as in [::1]:9092"))
                }
                _ => Ok((rest.to_owned(), None)),
            };
        }
        let (host, port) = match rest.strip_prefix('[') {
            Some(bracketed) => {
                let (host, after) = bracketed.split_once(']').ok_or(invalid("its bracket is not closed"))?;
                let without_zone = host.split_once('%').map_or(host, |(ip, _)| ip);
                without_zone
                    .parse::<Ipv6Addr>()
                    .map_err(|_| invalid("only IPv6 addresses go in brackets"))?;
                match after {
                    "" => (host, None),
                    _ => (host, Some(after.strip_prefix(':').ok_or(invalid("expected :port after ]"))?)),
                }
            }
            None => {
                let (host, port) = rest.rsplit_once(':').map_or((rest, None), |(h, p)| (h, Some(p)));
                check_name(host).map_err(invalid)?;
                (host, port)
            }
        };
        let port = port.map(str::parse).transpose();
        Ok((host.to_owned(), port.map_err(|_| invalid("its port is not a number from 0 to 65535"))?))
    }

    /// Whether an entry of this list names a listener that Kafka serves with TLS.
    pub fn list_names_tls(text: &str) -> bool {
        text.to_ascii_uppercase().contains("SSL://")
    }

    pub fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }
}

fn looks_like_host_and_port(host: &str, port: &str) -> bool {
    host.parse::<Ipv6Addr>().is_ok() && port.parse::<u16>().is_ok()
}

fn check_name(host: &str) -> Result<(), &'static str> {
    match host {
        "" => Err("it has no host; 0.0.0.0 or [::] listens on every interface"),
        _ if host.contains('@') => Err("it cannot carry a user name or password"),
        _ if host.contains(':') => Err("put an IPv6 address in brackets, as in [::1]:9092"),
        _ if host.len() > 253 => Err("its host is longer than 253 characters"),
        _ if !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) => {
            Err("a host has only letters, digits, dots, hyphens and underscores")
        }
        _ => Ok(()),
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = Self::split(text)?;
        Ok(Self { host, port: port.ok_or_else(|| AddressError::new(text, "it has no port"))? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Brokers name hosts too, and their text ends up in logs.
        let host = self.host.escape_debug();
        if self.host.contains(':') {
            write!(f, "[{host}]:{}", self.port)
        } else {
            write!(f, "{host}:{}", self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_type_them() {
        let list = Address::parse_list(" PLAINTEXT://a:1, b.example.com ,[::1]:3 sasl_ssl://k_4:4/,fe80::1,");
        let shown: Vec<_> = list.unwrap().iter().map(Address::to_string).collect();
        assert_eq!(shown, ["a:1", "b.example.com:9092", "[::1]:3", "k_4:4", "[fe80::1]:9092"]);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("", "host:port"),
            (":9092", "no host"),
            ("a:99999", "port"),
            ("a:", "port"),
            ("a:0", "port 0"),
            ("::1:9092", "brackets"),
            ("::1:19092", "brackets"),
            ("[::1:9092", "not closed"),
            ("[name]:1", "only IPv6"),
            ("a:1;b:2", "brackets"),
            ("a/b:1", "letters"),
        ] {
            let error = Address::parse_list(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
        assert!("host".parse::<Address>().unwrap_err().to_string().contains("no port"));
    }

    #[test]
    fn a_password_is_not_repeated() {
        let error = Address::parse_list("kafka://me:hunter2@host:9092").unwrap_err().to_string();
        assert!(error.contains("password") && !error.contains("hunter2"), "{error}");
    }
}
