//! TLS settings for both legs, from PEM files as people have them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore, ServerConfig};

/// A certificate chain, leaf first, and its private key. Both may be in one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPairFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// TLS towards the brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UpstreamTls {
    /// The system's roots if absent.
    pub ca: Option<PathBuf>,
    pub identity: Option<KeyPairFiles>,
}

/// TLS towards the clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenTls {
    pub identity: KeyPairFiles,
    /// If present, every client needs a certificate that it has signed.
    pub client_ca: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("this system has no root certificates; install them, or set `ca`")]
    NoSystemRoots,
    #[error("TLS cannot be set up: {0}")]
    Setup(#[from] rustls::Error),
}

fn unusable(path: &Path, problem: impl ToString) -> TlsError {
    TlsError::File { path: path.to_owned(), problem: problem.to_string() }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with only a C compiler")]
pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl UpstreamTls {
    pub fn load(&self) -> Result<Arc<ClientConfig>, TlsError> {
        let roots = self.ca.as_deref().map_or_else(system_roots, read_roots)?;
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(Arc::new(match &self.identity {
            Some(files) => files.load(|chain, key| builder.with_client_auth_cert(chain, key))?,
            None => builder.with_no_client_auth(),
        }))
    }
}

impl ListenTls {
    pub fn load(&self) -> Result<Arc<ServerConfig>, TlsError> {
        let verifier = match &self.client_ca {
            Some(path) => WebPkiClientVerifier::builder_with_provider(read_roots(path)?.into(), provider())
                .build()
                .map_err(|error| unusable(path, error))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        self.identity.load(|chain, key| builder.with_single_cert(chain, key)).map(Arc::new)
    }

    /// Whether clients would accept the certificate for this host.
    pub fn covers(&self, host: &str) -> bool {
        let Ok(chain) = read_certificates(&self.identity.cert) else { return false };
        let leaf = chain.first().and_then(|leaf| rustls::server::ParsedCertificate::try_from(leaf).ok());
        leaf.zip(host.try_into().ok())
            .is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, &name).is_ok())
    }
}

impl KeyPairFiles {
    fn load<T>(
        &self,
        configure: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
    ) -> Result<T, TlsError> {
        configure(read_certificates(&self.cert)?, read_key(&self.key)?).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => unusable(
                &self.key,
                format!("this key does not belong to the first certificate in {}", self.cert.display()),
            ),
            rustls::Error::InvalidCertificate(_) => unusable(&self.cert, explain_rustls(&error)),
            _ => {
                unusable(&self.key, format!("{error}; use RSA (2048 to 4096 bits), P-256, P-384 or Ed25519"))
            }
        })
    }
}

/// For a client that takes certificates, not a store of them.
pub(super) fn root_certificates(ca: Option<&Path>) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    ca.map_or_else(system_roots, read_roots)?;
    ca.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read_certificates)
}

fn system_roots() -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() { Err(TlsError::NoSystemRoots) } else { Ok(roots) }
}

fn read_roots(path: &Path) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        roots.add(certificate).map_err(|error| unusable(path, error))?;
    }
    Ok(roots)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let text = read_pem(path)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it has no BEGIN CERTIFICATE section")),
        Ok(chain) => Ok(chain),
        Err(error) => Err(unusable(path, damaged(&error))),
    }
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    let text = read_pem(path)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        let command = format!("openssl pkey -in {} -out plain.key", path.display());
        return Err(unusable(path, format!("the key is encrypted; decrypt it with `{command}`")));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => unusable(path, "it has no PRIVATE KEY section"),
        _ => unusable(path, damaged(&error)),
    })
}

/// The library's own messages quote the file, which may be a key.
fn damaged(error: &pem::Error) -> &'static str {
    match error {
        pem::Error::MissingSectionEnd { .. } => "a PEM section has no END line",
        _ => "a PEM section is damaged",
    }
}

/// Drops what editors and YAML leave behind: a byte-order mark, indentation, trailing spaces.
fn read_pem(path: &Path) -> Result<String, TlsError> {
    let bytes = std::fs::read(path).map_err(|error| unusable(path, error))?;
    let text = String::from_utf8_lossy(&bytes);
    if !text.contains("-----BEGIN ") {
        return Err(unusable(path, not_pem(&bytes, path)));
    }
    Ok(text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn not_pem(bytes: &[u8], path: &Path) -> String {
    let path = path.display();
    let from_pkcs12 =
        |file: &dyn std::fmt::Display| format!("openssl pkcs12 -in {file} -nodes -out store.pem");
    match bytes {
        [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => format!(
            "it is a Java keystore (JKS), not PEM; convert it with `keytool -importkeystore -srckeystore {path} \
             -destkeystore store.p12 -deststoretype PKCS12 && {}`",
            from_pkcs12(&"store.p12")
        ),
        // An ASN.1 sequence, of any length form, that starts with version 3.
        [0x30, 0x80, 2, 1, 3, ..]
        | [0x30, 0x81, _, 2, 1, 3, ..]
        | [0x30, 0x82, _, _, 2, 1, 3, ..]
        | [0x30, 0x83, _, _, _, 2, 1, 3, ..] => {
            format!("it is a PKCS#12 store, not PEM; convert it with `{}`", from_pkcs12(&path))
        }
        [0x30, 0x82, _, _, 0x30, ..] => format!(
            "it is a DER certificate, not PEM; convert it with `openssl x509 -inform der -in {path} -out cert.pem`"
        ),
        [0x30, ..] => format!(
            "it is a DER key, not PEM; convert it with `openssl pkey -inform der -in {path} -out key.pem`"
        ),
        [] => "it is empty".to_owned(),
        _ => "it is not PEM: no line starts with -----BEGIN".to_owned(),
    }
}

/// An I/O error in words, with the likely cause if TLS raised it.
pub fn explain(error: &io::Error) -> String {
    error.get_ref().and_then(|inner| inner.downcast_ref()).map_or_else(|| error.to_string(), explain_rustls)
}

fn explain_rustls(error: &rustls::Error) -> String {
    use {AlertDescription as Alert, rustls::Error};
    let cause = match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not signed by a trusted CA"
        }
        Error::InvalidCertificate(CertificateError::Other(other)) => match format!("{other:?}") {
            text if text.contains("UnsupportedCertVersion") => {
                "the certificate is X.509 v1; issue it again with a subjectAltName"
            }
            text if text.contains("CaUsedAsEndEntity") => {
                "the certificate is a CA's; issue one with basicConstraints=CA:FALSE"
            }
            _ => return error.to_string(),
        },
        Error::NoCertificatesPresented => {
            "it sent no client certificate, which listen.tls.client_ca requires"
        }
        Error::AlertReceived(Alert::CertificateRequired) => "it wants a client certificate",
        Error::AlertReceived(Alert::UnknownCA) => "it does not trust the CA of the proxy's certificate",
        Error::AlertReceived(Alert::BadCertificate | Alert::CertificateUnknown) => {
            "it turned down the proxy's certificate, or wanted one: check the CA and the host name"
        }
        Error::InvalidMessage(_) => "it does not speak TLS",
        _ => return error.to_string(),
    };
    format!("{cause} ({error})")
}

/// Whether these first bytes are a TLS handshake or alert. As a Kafka frame they would declare over 350 MB.
pub fn looks_like_tls(start: &[u8]) -> bool {
    matches!(start, [0x15 | 0x16, 3, 0..=4, ..])
}
