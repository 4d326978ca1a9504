//! Certificates and keys in the forms that openssl and keytool write.

use std::path::{Path, PathBuf};

use kdedup::cluster::tls::{KeyPairFiles, ListenTls};

use crate::support::process::{self, run};
use crate::support::proxy::Proxy;

/// A root, an intermediate, and leaves with an RSA and an EC key.
const MAKE: &str = "
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=root -keyout root.key -out root.pem
sign() { openssl req -x509 -key $1.key -subj /CN=$1 -CA $2.pem -CAkey $2.key -addext $3 -addext $4 -out $1.pem; }
openssl genpkey -algorithm ed25519 -out middle.key
sign middle root basicConstraints=critical,CA:TRUE keyUsage=keyCertSign
openssl genrsa -traditional -out rsa.key 2048
openssl ecparam -name secp384r1 -genkey -out ec.key
for leaf in rsa ec; do
    sign $leaf middle basicConstraints=CA:FALSE subjectAltName=IP:127.0.0.1
    cat $leaf.pem middle.pem > $leaf-chain.pem
done
openssl pkcs12 -export -inkey rsa.key -in rsa-chain.pem -passout pass:changeit -out store.p12
";

fn shell(dir: &Path, script: &str) -> String {
    process::tool("openssl");
    run(process::command("bash").args(["-ec", script]).current_dir(dir))
}

fn made() -> PathBuf {
    let dir = process::scratch("pem");
    shell(&dir, MAKE);
    dir
}

fn load(dir: &Path, cert: &str, key: &str) -> Result<(), String> {
    let tls =
        ListenTls { identity: KeyPairFiles { cert: dir.join(cert), key: dir.join(key) }, client_ca: None };
    tls.load().map(drop).map_err(|error| error.to_string())
}

#[test]
fn pem_files_as_people_have_them_serve_a_verified_handshake() {
    let dir = made();
    shell(
        &dir,
        r"openssl pkey -in rsa.key -out pkcs8.key
        openssl pkcs12 -in store.p12 -passin pass:changeit -nodes -out bag.pem
        { printf '\xef\xbb\xbf'; cat ec-chain.pem ec.key; } | sed 's/$/\r/' > windows.pem
        cat rsa.key rsa-chain.pem | sed 's/^/    /' | head -c -1 > indented.pem",
    );
    let nobody = crate::support::ports::Ports::reserve();
    for (cert, key) in [
        ("rsa-chain.pem", "rsa.key"),
        ("rsa-chain.pem", "pkcs8.key"),
        ("ec-chain.pem", "ec.key"),
        ("bag.pem", "bag.pem"),
        ("windows.pem", "windows.pem"),
        ("indented.pem", "indented.pem"),
    ] {
        let tls = format!("[listen]\ntls = {{ cert = {:?}, key = {:?} }}", dir.join(cert), dir.join(key));
        let mut proxy = Proxy::to(&nobody.address(0)).config(&tls);
        proxy.spawn();
        crate::support::raw::Connection::open(&proxy.bootstrap());
        for protocol in ["-tls1_2", "-tls1_3"] {
            let checks = "-CAfile root.pem -verify_ip 127.0.0.1 -verify_return_error";
            let said = shell(
                &dir,
                &format!("openssl s_client {protocol} {checks} -connect {} < /dev/null", proxy.bootstrap()),
            );
            assert!(said.contains("Verification: OK"), "{key}: {said}");
        }
    }
}

#[test]
fn other_forms_get_a_command_that_converts_them() {
    let dir = made();
    shell(
        &dir,
        "keytool -importkeystore -srckeystore store.p12 -srcstorepass changeit \
            -destkeystore store.jks -deststoretype JKS -deststorepass changeit
        mv store.p12 given.p12
        openssl pkey -in rsa.key -aes256 -passout pass:changeit -out locked.key
        openssl rsa -in rsa.key -traditional -aes256 -passout pass:changeit -out locked-pkcs1.key
        openssl pkey -in rsa.key -outform der -out key.der
        openssl x509 -in rsa.pem -outform der -out cert.der",
    );
    for (given, named, converted) in [
        (["store.jks", "store.jks"], "JKS", ["store.pem", "store.pem"]),
        (["given.p12", "given.p12"], "PKCS#12", ["store.pem", "store.pem"]),
        (["rsa.pem", "locked.key"], "encrypted", ["rsa.pem", "plain.key"]),
        (["rsa.pem", "locked-pkcs1.key"], "encrypted", ["rsa.pem", "plain.key"]),
        (["rsa.pem", "key.der"], "DER key", ["rsa.pem", "key.pem"]),
        (["cert.der", "rsa.key"], "DER certificate", ["cert.pem", "rsa.key"]),
    ] {
        let error = load(&dir, given[0], given[1]).unwrap_err();
        assert!(error.contains(named), "{error}");
        // A person would be asked for the passwords.
        let command = (error.split('`').nth(1).unwrap())
            .replace(" -in ", " -passin pass:changeit -in ")
            .replace(" -destkeystore", " -srcstorepass changeit -deststorepass changeit -destkeystore");
        shell(&dir, &format!("rm -f store.pem plain.key\n{command}"));
        assert_eq!(load(&dir, converted[0], converted[1]), Ok(()), "{command}");
    }

    for (cert, key, named) in [
        ("rsa.pem", "ec.key", "does not belong to the first certificate"),
        ("rsa.key", "rsa.key", "no BEGIN CERTIFICATE"),
        ("rsa.pem", "rsa.pem", "no PRIVATE KEY"),
        ("rsa.pem", "missing.key", "missing.key"),
    ] {
        let error = load(&dir, cert, key).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}
