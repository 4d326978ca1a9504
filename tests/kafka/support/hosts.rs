//! Host names that only the processes of one test know, by way of nss_wrapper.

use std::path::PathBuf;

use super::process;

pub struct Hosts(PathBuf);

impl Hosts {
    /// `lines` are those of /etc/hosts.
    pub fn new(lines: &str) -> Self {
        process::tool("resolver");
        let hosts = Self(process::scratch("hosts").join("hosts"));
        hosts.set(lines);
        hosts
    }

    pub fn set(&self, lines: &str) {
        // The file is read again when its time differs, in whole seconds.
        let before = self.0.metadata().and_then(|file| file.modified());
        std::fs::write(&self.0, format!("127.0.0.1 localhost\n{lines}\n")).unwrap();
        if let Ok(before) = before {
            let file = std::fs::File::options().write(true).open(&self.0).unwrap();
            file.set_modified(before + std::time::Duration::from_secs(2)).unwrap();
        }
    }

    pub fn env(&self) -> [(&str, &str); 3] {
        let file = self.0.to_str().unwrap();
        [("LD_PRELOAD", "libnss_wrapper.so"), ("NSS_WRAPPER_HOSTS", file), ("GODEBUG", "netdns=cgo")]
    }
}
