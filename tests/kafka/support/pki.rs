//! A certificate authority for one test.

use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{process, unique};

pub struct Authority {
    pub ca: PathBuf,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

#[derive(Clone)]
pub struct Issued {
    pub cert: PathBuf,
    /// In PKCS#8.
    pub key: PathBuf,
    /// The key and then the certificate.
    pub both: PathBuf,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, unique("authority"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { ca: write(&process::scratch("authority"), "ca.pem", &issuer.pem()), issuer }
    }

    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> Issued {
        let hosts: Vec<_> = hosts.iter().map(|&host| host.to_owned()).collect();
        let mut params = CertificateParams::new(hosts).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        let pair = KeyPair::generate().unwrap();
        let (cert, key) = (params.signed_by(&pair, &self.issuer).unwrap().pem(), pair.serialize_pem());
        let dir = process::scratch("certificate");
        Issued {
            cert: write(&dir, "cert.pem", &cert),
            key: write(&dir, "key.pem", &key),
            both: write(&dir, "both.pem", &(key + &cert)),
        }
    }
}

impl Issued {
    /// The `cert` and `key` of a `tls` table.
    pub fn toml(&self) -> String {
        format!("cert = {:?}, key = {:?}", self.cert, self.key)
    }
}

fn write(dir: &Path, name: &str, text: &str) -> PathBuf {
    std::fs::write(dir.join(name), text).unwrap();
    dir.join(name)
}
