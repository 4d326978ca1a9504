//! Headless Chromium, driven by the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::support::process::{self, Process};
use crate::support::{PATIENCE, retry};

pub struct Browser {
    /// Everything that the page has reported unasked.
    pub events: Vec<Value>,
    process: Process,
    messages: mpsc::Receiver<Value>,
    session: Option<Value>,
    last_id: u64,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        process::tool("packages");
        let dir = process::scratch("chromium");
        let mut command = process::command("sh");
        // Chromium wants its pipe on descriptors 3 and 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"]);
        command.args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--remote-debugging-pipe",
        ]);
        command.args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
        command.args(["--disable-background-networking", &format!("--user-data-dir={}", dir.display())]);
        let mut process = Process::spawn_piped(command, &dir.join("chromium.log"));
        let frames = BufReader::new(process.child.stdout.take().unwrap()).split(0).map_while(Result::ok);
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            frames.map(|frame| serde_json::from_slice(&frame).unwrap()).try_for_each(|each| sender.send(each))
        });

        let mut browser = Self { events: Vec::new(), process, messages, session: None, last_id: 0 };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let mut attached =
            browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = Some(attached["sessionId"].take());
        for domain in ["Runtime", "Network", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Page.navigate", json!({"url": url}));
        browser
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.process.child.stdin.as_ref().unwrap().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).expect(method);
            if message["id"] == self.last_id {
                assert_eq!(message["error"], Value::Null, "{method}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    #[track_caller]
    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"].take()
    }

    /// Waits until the elements that the selector finds have these texts.
    #[track_caller]
    pub fn expect(&mut self, selector: &str, texts: &[&str]) {
        let expression =
            format!("[...document.querySelectorAll({selector:?})].map((found) => found.textContent)");
        retry(&format!("{selector} to be {texts:?}"), || match self.evaluate(&expression) {
            found if found == json!(texts) => Ok(()),
            found => Err(found),
        });
    }
}
