//! Real producers in a process of their own, which send numbered records at a given pace.
//!
//! `java/Paced.java` and `python/paced.py` answer each of these lines with one line:
//!
//! - `open BOOTSTRAP ACKS LINGER_MS NAME PREFIX TOPICS` adds a producer. Its record N has the key `NAME/N`,
//!   and goes to the topic `PREFIX-(N % TOPICS)`.
//! - `send INTERVAL_MICROS VALUE_BYTES N,N,... N,N,...` has a list for each producer. They take turns, spread
//!   over the interval. Unless that is 0, the answer lists each one's latencies in microseconds in the same way.
//! - `close` ends all producers.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::ChildStdout;
use std::time::Duration;

use super::lane::Lane;
use crate::figures::Rounds;
use crate::rig::Rig;
use crate::support::process::{self, Process};

pub const CLIENTS: [&str; 2] = ["Java", "librdkafka"];

pub struct Pump {
    process: Process,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Pump {
    /// One for each of `CLIENTS`.
    pub fn start(rig: &Rig) -> [Self; 2] {
        let mut python = process::command(process::tool("python").join("bin/python"));
        python.arg("-B").arg(process::checkout("benches/proxy/python/paced.py"));
        [rig.java("Paced"), python].map(|command| {
            let mut process = Process::spawn_piped(command, &process::scratch("pump").join("pump.log"));
            Self { replies: BufReader::new(process.child.stdout.take().unwrap()).lines(), process }
        })
    }

    pub fn open(&mut self, bootstrap: &str, acks: i16, linger_ms: u32, lane: &Lane) {
        let Lane { name, prefix, topics, .. } = lane;
        self.order(&format!("open {bootstrap} {acks} {linger_ms} {name} {prefix} {}", topics.len()));
        self.finish();
    }

    /// Starts the sending, and does not wait for it.
    pub fn send(&mut self, interval: Duration, value_bytes: usize, plans: &[Vec<usize>]) {
        let list = |plan: &Vec<usize>| plan.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let plans: Vec<_> = plans.iter().map(list).collect();
        self.order(&format!("send {} {value_bytes} {}", interval.as_micros(), plans.join(" ")));
    }

    /// Waits until all is delivered. Returns each producer's latencies in milliseconds, if it was paced.
    pub fn finish(&mut self) -> Vec<Rounds> {
        let reply = self.replies.next().expect("a producer has failed").unwrap();
        let millis = |micros: &str| micros.parse::<f64>().unwrap() / 1000.0;
        reply.split_whitespace().map(|times| Rounds(times.split(',').map(millis).collect())).collect()
    }

    pub fn close(&mut self) {
        self.order("close");
        self.finish();
    }

    fn order(&mut self, line: &str) {
        self.process.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}
