//! Blocks of free ports that stay ours while a server restarts.

use std::fs::File;
use std::net::TcpListener;

/// Below the range that the kernel gives to outgoing connections.
const RANGE: std::ops::Range<u16> = 20_000..32_000;

pub struct Ports {
    pub first: u16,
    /// Keeps other tests, in this process or another, off the block.
    _lock: File,
}

impl Ports {
    pub const COUNT: u16 = 32;

    pub fn reserve() -> Self {
        let locks = std::env::temp_dir().join(format!("kdedup-ports-{}", rustix::process::getuid().as_raw()));
        std::fs::create_dir_all(&locks).unwrap();
        let mut blocks: Vec<u16> = RANGE.step_by(Self::COUNT.into()).collect();
        fastrand::shuffle(&mut blocks);
        let take = |first: u16| {
            let lock = File::create(locks.join(first.to_string())).unwrap();
            lock.try_lock().ok()?;
            let free =
                (first..first + Self::COUNT).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
            free.then_some(Self { first, _lock: lock })
        };
        blocks.into_iter().find_map(take).expect("no block of ports is free")
    }

    pub fn port(&self, index: u16) -> u16 {
        assert!(index < Self::COUNT);
        self.first + index
    }

    pub fn address(&self, index: u16) -> String {
        format!("127.0.0.1:{}", self.port(index))
    }
}
