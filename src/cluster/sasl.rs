//! The proxy's own login: PLAIN (RFC 4616), SCRAM (RFC 5802) and OAUTHBEARER (RFC 7628).
//!
//! rsasl would take any iteration count that a broker names, and bring a second set of hashes.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::{hmac, pbkdf2};

use super::Bearer;

/// Kafka allows 4,096 to 16,384. Fewer would weaken the proof, and far more would stall a thread.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=1 << 17;

#[derive(Clone, PartialEq, Eq)]
pub enum Sasl {
    Password(Password),
    Bearer(Bearer),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Password {
    pub mechanism: Mechanism,
    pub username: String,
    pub password: String,
}

impl Sasl {
    pub fn mechanism(&self) -> Mechanism {
        if let Self::Password(password) = self { password.mechanism } else { Mechanism::OauthBearer }
    }
}

/// It says whose login this is, and no secret.
impl fmt::Debug for Sasl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Password(password) => write!(f, "user {:?}", password.username),
            Self::Bearer(_) => f.write_str("the token"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    ScramSha256,
    ScramSha512,
    OauthBearer,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
            Self::OauthBearer => "OAUTHBEARER",
        }
    }
}

impl FromStr for Mechanism {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_uppercase().replace('_', "-");
        let known = [Self::Plain, Self::ScramSha256, Self::ScramSha512, Self::OauthBearer];
        known.into_iter().find(|mechanism| mechanism.name() == name).ok_or_else(|| {
            format!("{text:?} is not one of PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER")
        })
    }
}

/// What the client's side of a login expects next.
pub(super) enum Login<'a> {
    Acceptance,
    /// A broker that turns a token down first gives its reason as a challenge.
    Silence,
    Refusal,
    Challenge {
        sasl: &'a Password,
        nonce: String,
    },
    Signature {
        key: hmac::Key,
        transcript: String,
    },
}

impl<'a> Login<'a> {
    /// Also returns the first token.
    pub fn start(sasl: &'a Password) -> Result<(Self, Vec<u8>), &'static str> {
        if sasl.mechanism == Mechanism::Plain {
            return Ok((Self::Acceptance, format!("\0{}\0{}", sasl.username, sasl.password).into_bytes()));
        }
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|_| "the system has no random numbers")?;
        let nonce = format!("{:032x}", u128::from_be_bytes(random));
        let token = format!("n,,{}", greeting(sasl, &nonce));
        Ok((Self::Challenge { sasl, nonce }, token.into_bytes()))
    }

    /// The next token, or none when the login is complete.
    pub fn answer(&mut self, token: &[u8]) -> Result<Option<Vec<u8>>, &'static str> {
        let token = String::from_utf8_lossy(token);
        match self {
            Self::Acceptance => Ok(None),
            Self::Silence if token.is_empty() => Ok(None),
            Self::Silence => {
                *self = Self::Refusal;
                Ok(Some(vec![1]))
            }
            Self::Refusal => Err("the broker has turned the token down"),
            Self::Challenge { sasl, nonce } => {
                let (proof, next) = prove(sasl, nonce, &token).ok_or("the broker's challenge is invalid")?;
                *self = next;
                Ok(Some(proof.into_bytes()))
            }
            Self::Signature { key, transcript } => attribute(&token, "v=")
                .and_then(|signature| BASE64.decode(signature).ok())
                .and_then(|signature| hmac::verify(key, transcript.as_bytes(), &signature).ok())
                .map(|()| None)
                .ok_or("the broker does not know the password that it accepted"),
        }
    }
}

fn greeting(sasl: &Password, nonce: &str) -> String {
    format!("n={},r={nonce}", sasl.username.replace('=', "=3D").replace(',', "=2C"))
}

fn attribute<'t>(token: &'t str, name: &str) -> Option<&'t str> {
    token.split(',').find_map(|part| part.strip_prefix(name))
}

fn prove(sasl: &Password, own_nonce: &str, challenge: &str) -> Option<(String, Login<'static>)> {
    let nonce = attribute(challenge, "r=").filter(|nonce| nonce.starts_with(own_nonce))?;
    let salt = BASE64.decode(attribute(challenge, "s=")?).ok()?;
    let iterations = attribute(challenge, "i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;
    let (derivation, mac) = match sasl.mechanism {
        Mechanism::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        _ => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
    };
    let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(mac, key), text.as_bytes());

    // Like Kafka, takes the password's UTF-8 as it is, without SASLprep.
    let mut salted = vec![0; mac.digest_algorithm().output_len()];
    pbkdf2::derive(derivation, NonZeroU32::new(iterations)?, &salt, sasl.password.as_bytes(), &mut salted);
    let client_key = sign(&salted, "Client Key");
    let stored_key = ring::digest::digest(mac.digest_algorithm(), client_key.as_ref());
    let unproven = format!("c=biws,r={nonce}");
    let transcript = format!("{},{challenge},{unproven}", greeting(sasl, own_nonce));
    let signature = sign(stored_key.as_ref(), &transcript);
    let proof: Vec<u8> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();

    let key = hmac::Key::new(mac, sign(&salted, "Server Key").as_ref());
    Some((format!("{unproven},p={}", BASE64.encode(proof)), Login::Signature { key, transcript }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const JOINED: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn user() -> Password {
        Password { mechanism: Mechanism::ScramSha256, username: "user".into(), password: "pencil".into() }
    }

    #[test]
    fn scram_matches_the_example_of_rfc_7677() {
        let sasl = user();
        let mut login = Login::Challenge { sasl: &sasl, nonce: NONCE.into() };
        let proof = login.answer(format!("{JOINED},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096").as_bytes());
        let expected = format!("c=biws,{JOINED},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(proof, Ok(Some(expected.into_bytes())));
        assert!(login.answer(b"v=AAAATRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").is_err());
        assert_eq!(login.answer(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="), Ok(None));
    }

    #[test]
    fn a_weak_or_foreign_challenge_gets_no_proof() {
        for challenge in [format!("{JOINED},s=AAAA,i=1"), "r=other,s=AAAA,i=4096".into(), String::new()] {
            assert!(prove(&user(), NONCE, &challenge).is_none(), "{challenge}");
        }
    }

    #[test]
    fn the_password_is_never_shown() {
        assert!(!format!("{:?}", Sasl::Password(user())).contains("pencil"));
    }
}
