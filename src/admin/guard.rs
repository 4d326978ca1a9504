//! Who may use the admin routes.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, StatusCode};
use ring::digest::{SHA256, digest};

use crate::cluster::Address;

#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

pub type Denial = (StatusCode, &'static str);

/// A web page can point its own name at 127.0.0.1, and so reach a port that trusts this machine.
/// Such a request still carries the page's name.
pub fn check_host(headers: &HeaderMap, own_name: &str) -> Result<(), Denial> {
    let Some(host) = headers.get(HOST) else { return Ok(()) };
    match host.to_str().map(Address::split) {
        Ok(Ok((name, _)))
            if name.parse::<IpAddr>().is_ok()
                || ["localhost", own_name].iter().any(|known| known.eq_ignore_ascii_case(&name)) =>
        {
            Ok(())
        }
        _ => Err((
            StatusCode::FORBIDDEN,
            "on a loopback address the Host header must be localhost or an IP address",
        )),
    }
}

/// For a request that changes something, or reveals what a topic holds.
pub fn check_change(headers: &HeaderMap, is_loopback: bool, token: Option<&Token>) -> Result<(), Denial> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if let Some(origin) = text(ORIGIN)
        && origin.split_once("://").is_none_or(|(_, host)| Some(host) != text(HOST))
    {
        return Err((StatusCode::FORBIDDEN, "requests from other web origins are refused"));
    }
    let shown = text(AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    match (token, shown) {
        (None, _) if is_loopback => Ok(()),
        (None, _) => Err((
            StatusCode::FORBIDDEN,
            "the admin address is not loopback, so this needs a token: give the proxy admin.token_file",
        )),
        (Some(token), Some((_, shown))) if token.matches(shown.trim()) => Ok(()),
        (Some(_), Some(_)) => Err((StatusCode::UNAUTHORIZED, "the token is wrong")),
        (Some(_), None) => Err((
            StatusCode::UNAUTHORIZED,
            "this needs the token: use --admin-token-file or KDEDUP_ADMIN_TOKEN",
        )),
    }
}

impl Token {
    pub fn header_value(&self) -> String {
        format!("Bearer {}", self.0)
    }

    /// Compares hashes, so that the time taken tells nothing of the token.
    fn matches(&self, shown: &str) -> bool {
        digest(&SHA256, self.0.as_bytes()).as_ref() == digest(&SHA256, shown.as_bytes()).as_ref()
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("the admin token must be one word of ASCII; make one with `openssl rand -hex 24`");
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn only_names_that_no_stranger_controls_are_served() {
        for host in ["localhost:9644", "LOCALHOST", "127.0.0.1:9644", "[::1]:9644", "mine:9644"] {
            assert!(check_host(&headers(&[("host", host)]), "mine").is_ok(), "{host}");
        }
        for host in ["page.example:9644", "localhost.page.example", "127.0.0.1.page.example", ""] {
            assert!(check_host(&headers(&[("host", host)]), "mine").is_err(), "{host}");
        }
    }

    #[test]
    fn a_change_needs_the_token_if_there_is_one_or_the_address_is_not_loopback() {
        let token: Token = "secret\n".parse().unwrap();
        for (is_loopback, token, shown, status) in [
            (true, None, None, None),
            (false, None, None, Some(403)),
            (false, None, Some("Bearer "), Some(403)),
            (true, Some(&token), None, Some(401)),
            (false, Some(&token), Some("Bearer secre"), Some(401)),
            (false, Some(&token), Some("Basic secret"), Some(401)),
            (false, Some(&token), Some("bearer secret"), None),
        ] {
            let headers = headers(shown.map(|shown| ("authorization", shown)).as_slice());
            let denial = check_change(&headers, is_loopback, token).err();
            assert_eq!(denial.map(|(status, _)| status.as_u16()), status, "{is_loopback} {shown:?}");
        }
    }

    #[test]
    fn a_change_from_another_origin_is_refused() {
        let from =
            |origin| check_change(&headers(&[("host", "localhost:9644"), ("origin", origin)]), true, None);
        assert!(from("http://localhost:9644").is_ok());
        for origin in ["null", "http://localhost:8080", "https://page.example", ""] {
            assert!(from(origin).is_err(), "{origin}");
        }
    }
}
