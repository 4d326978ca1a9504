//! The command line and the settings, with no service running.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const UPSTREAM: &str = "[upstream]\nbootstrap = \"localhost:9092\"\n";

struct Folder(TempDir);

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    /// Words before the command that hold a `=` are variables, as in a shell.
    fn run(&self, line: &str) -> Outcome {
        let words = || line.split_whitespace();
        let variables = words().map_while(|word| word.split_once('='));
        let mut command = Command::new(env!("CARGO_BIN_EXE_kdedup"));
        command
            .current_dir(&self.0)
            .env_clear()
            .envs(variables.clone())
            .args(words().skip(variables.count()));
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!((self.status, self.stderr.as_str()), (0, ""));
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, cause: &str) {
        assert_eq!((self.status, self.stdout.as_str()), (status, ""), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no {cause:?} in: {}", self.stderr);
    }
}

fn check_file(contents: impl AsRef<[u8]>) -> Outcome {
    Folder::new().with("k.toml", contents).run("check --offline --json --config k.toml")
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let findings =
        Folder::new().run("check --offline --json --upstream localhost:9092 --topic orders").json();
    let rule = json!({"number": 1, "topics": ["orders"], "identity": "key", "match": "any",
        "window_seconds": 600.0, "window_from": "written", "scope": "topic", "action": "drop",
        "offsets": "exact"});
    assert_eq!(findings["rules"], json!([rule]));
    assert_eq!((&findings["listen"], &findings["warnings"]), (&json!("127.0.0.1:19092"), &json!([])));
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let rules = "[[rule]]\ntopics = ['a']\nwindow = '1s'\n[[rule]]\ntopics = ['b']\nidentity = 'value'\n";
    let folder = Folder::new().with("k.toml", format!("{UPSTREAM}{rules}"));
    let check = |variables: &str, flags: &str| {
        folder.run(&format!("KDEDUP_CONFIG=k.toml {variables} check --offline --json {flags}")).json()
    };
    let window = |variables, flags| check(variables, flags)["rules"][0]["window_seconds"].as_f64().unwrap();
    assert_eq!(window("KDEDUP_WINDOW= KDEDUP_TOPIC=", ""), 1.0);
    assert_eq!(window("KDEDUP_WINDOW=2s", ""), 2.0);
    assert_eq!(window("KDEDUP_WINDOW=2s", "--window 3s"), 3.0);

    let matching = |variables, flags| check(variables, flags)["rules"][1]["match"].clone();
    assert_eq!(matching("KDEDUP_MATCH=", ""), "any");
    assert_eq!(matching("KDEDUP_MATCH=latest", ""), "latest");
    assert_eq!(matching("KDEDUP_MATCH=latest", "--match any"), "any");

    let dry_run = &check("", "--action observe")["rules"];
    assert_eq!(
        [&dry_run[0]["action"], &dry_run[1]["action"], &dry_run[1]["identity"]],
        ["observe", "observe", "value"]
    );

    let replaced = check("KDEDUP_TOPIC=c", "--topic d,e --topic f");
    assert_eq!(
        (&replaced["rules"][0]["topics"], &replaced["rules"][1]),
        (&json!(["d", "e", "f"]), &Value::Null)
    );
    assert!(replaced["warnings"][0].as_str().unwrap().contains("the file's rules are not used"));
}

#[test]
fn a_file_is_read_as_people_save_and_type_it() {
    let findings = check_file(
        "\u{feff}# é\r\n[upstream]\r\nbootstrap = ' PLAINTEXT://a:9092 , b:9092'\r\n[state]\r\nmemory = '512 MB'\r\n\
         [limits]\r\nconnections = 1_000\r\n[[rule]]\r\ntopics = 'a, b.* ,'\r\nidentity = ['key', ' header:x+y ']\r\n\
         window = '1h 30m'\r\naction = 'Tag'\r\nmatch = ' Latest'\r\n",
    );
    let rule = json!({"number": 1, "topics": ["a", "b.*"], "identity": r"key+header:x\+y", "match": "latest",
        "window_seconds": 5400.0, "window_from": "written", "scope": "topic", "action": "tag", "offsets": "exact"});
    assert_eq!(findings.json()["rules"], json!([rule]));
}

#[test]
fn every_mistake_is_reported_at_once_with_its_line() {
    let outcome = check_file(format!(
        "{UPSTREAM}[state]\nmemroy = '1GiB'\n[[rule]]\ntopics = ['a']\nwindow = 600\n[[rule]]\ntopics = ['b']\naction = 'dorp'\n"
    ));
    let expected = "error: k.toml:4: state.memroy: unknown key; did you mean `memory`?\n\
        error: k.toml:7: rule.window: 600 has no unit; write 600s, 600m, 600h or 600d\n\
        error: k.toml:10: rule.action: \"dorp\" is not one of drop, tag, observe; did you mean `drop`?\n";
    assert_eq!((outcome.status, outcome.stderr.as_str()), (2, expected));
}

#[test]
fn mistakes_in_a_file_are_named() {
    for (text, cause) in [
        ("[[rules]]\ntopics = ['a']", ":3: rules: unknown key; did you mean `rule`?"),
        ("[rule]\ntopics = ['a']", ":3: rule: start each rule with [[rule]]"),
        ("[[rule]]\nwindow = '1m'", ":3: rule: `topics` is missing"),
        ("[[rule]]\ntopics = []", ":4: rule.topics: name at least one topic"),
        ("[[rule]]\ntopics = [['a']]", ":4: rule.topics: expected a list of texts"),
        ("[[rule]]\ntopics = ['a|b']", ":4: rule.topics: '|' cannot be in a topic's name"),
        (
            "[[rule]]\ntopics = ['a']\nidentity = 'json:id'",
            r#":5: rule.identity: a JSON pointer starts with a slash: did you mean "/id"?"#,
        ),
        ("[[rule]]\ntopics = ['a']\nidentity = []", ":5: rule.identity: an identity needs at least one part"),
        (
            "[[rule]]\ntopics = ['a']\nmatch = 'last'",
            ":5: rule.match: \"last\" is not one of any, latest; did you mean `latest`?",
        ),
        ("[[rule]]\ntopics = ['a']\nwindow = 10m", "k.toml:5: "),
        ("[[rule]]\ntopics = ['a']\naction = 'observe'\naction = 'drop'", ":6: duplicate key"),
        ("[[rule]]\ntopics\u{a0}= ['a']", "this line has the character U+00A0"),
        ("[[rule]]\ntopics = [“a”]", "this line has the character U+201C"),
        ("action = 'observe'", ":3: upstream.action: unknown key; did you mean `rule.action`?"),
        ("'tls.ca' = 'x'", r#":3: upstream."tls.ca": unknown key"#),
        ("\"\\u001b[2J\" = 1", r"upstream.\u{1b}[2J: unknown key"),
        ("tls = false", ":3: upstream.tls: expected a table"),
        ("tls = { ca = 'gone.pem' }", "gone.pem: No such file"),
        ("tls = { cert = 'a.pem' }", ":3: upstream.tls: `key` is missing"),
        ("sasl = { mechanism = 'PLAIN', username = 'u', password = 'p' }", "did you mean `password_file`?"),
        (
            "[listen]\naddress = '0.0.0.0:19092'",
            ":4: listen.address: clients cannot dial 0.0.0.0:19092; name this host with --advertise",
        ),
        ("[listen]\naddress = 'localhost:9092'", "is the proxy's own address"),
        ("[state]\nmemory = 512", ":4: state.memory: 512 is 512 bytes"),
        ("[state]\non_outage = 'wait'", ":4: state.on_outage: \"wait\" is not one of forward, refuse"),
        ("[schema_registry]\nurl = 'host:8081'", ":4: schema_registry.url: expected a URL such as http://"),
        ("[schema_registry]\nurl = 'http://h/apis/registry/v2'", "as in https://HOST/apis/ccompat/v7"),
        ("[schema_registry]\nurl = 'http://h'\nusername = 'u'", "`password_file` is missing"),
        (
            "[schema_registry]\nurl = 'http://h'\nca = 'ca.pem'",
            ":5: schema_registry.ca: the URL asks for no TLS",
        ),
        ("[[rule]]\ntopics = ['a']\nschema = 'gone.avsc'", ":5: rule.schema: cannot read gone.avsc"),
        ("[[rule]]\ntopics = ['a']\nmessage = 'Order'", ":5: rule.message: it needs `schema`"),
        ("[audit]\nrecord = true", ":3: audit: `file` is missing"),
        ("[limits]\nconnections = -1", ":4: limits.connections: \"-1\" is not a whole number"),
        ("[limits]\nframe = '1GiB'", "at least twice limits.frame"),
    ] {
        check_file(format!("{UPSTREAM}{text}\n")).assert_fails(2, cause);
    }
    check_file(b"# one\n# \xe9\n").assert_fails(2, "k.toml:2: the text is not UTF-8");
}

#[test]
fn mistakes_in_flags_and_variables_are_named() {
    for (line, cause) in [
        ("run", "name the cluster with --upstream"),
        ("run --config gone.toml", "cannot read gone.toml"),
        ("run --upstream localhost:9092 --window 10", "--window: 10 has no unit"),
        ("KDEDUP_MEMORY=lots run --upstream localhost:9092", "KDEDUP_MEMORY: \"lots\" is not a size"),
        ("run --upstream localhost:9092 --topic=", "--topic: name at least one topic"),
        ("KDEDUP_MATCH=all scan --upstream localhost:9092 --topic a", "KDEDUP_MATCH: \"all\" is not one of"),
        ("run --upstrem localhost:9092", "--upstream"),
        ("forget --topic orders.*", "without a wildcard"),
        ("status --admin 9644", "--admin: "),
    ] {
        Folder::new().run(line).assert_fails(2, cause);
    }
}

#[test]
fn a_schema_file_is_read_with_its_imports_and_its_mistakes_are_named() {
    let order = "\u{feff}syntax = 'proto3';\r\nimport 'common/money.proto';\r\nimport 'google/type/date.proto';\r\n\
                 message Order { Money price = 1; }\r\nmessage Refund {}\r\n";
    let folder =
        Folder::new().with("protos/shop/order.proto", order).with("bad.proto", "message A {\n int32 = 1; }");
    let check = "check --offline --json --upstream a:1 --topic a --identity field:/price --schema";
    folder.run(&format!("{check} bad.proto")).assert_fails(2, "bad.proto:2:");
    let check = format!("{check} protos/shop/order.proto");
    folder.run(&check).assert_fails(2, "order.proto imports common/money.proto, which is not in its folder");
    let folder = folder.with("protos/common/money.proto", "syntax = 'proto3'; message Money {}");
    folder.run(&check).assert_fails(2, "set `message` to the one that the values are: it has Order, Refund");
    assert_eq!(folder.run(&format!("{check} --message Order")).json()["warnings"], json!([]));
}

#[test]
fn secrets_are_not_shown() {
    let folder = Folder::new().with("k.toml", "[state]\nvalkey = \"redis://:hunter2@host\nmemory = 1");
    let variables = "KDEDUP_VALKEY=redis://:hunter2@host KDEDUP_ADMIN_TOKEN=hunter2é \
                     KDEDUP_SCHEMA_REGISTRY=htp://me:hunter2@host";
    for command in ["run --help", "check --offline --upstream a:1", "check --config k.toml"] {
        let Outcome { stdout, stderr, .. } = folder.run(&format!("{variables} {command}"));
        let said = stdout + &stderr;
        assert!(!said.is_empty() && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_rule_that_an_earlier_one_hides_is_warned_of() {
    let findings = check_file(format!(
        "{UPSTREAM}[[rule]]\ntopics = ['*']\n[[rule]]\ntopics = ['a']\naction = 'observe'"
    ));
    assert_eq!(findings.json()["warnings"], json!(["rule 2 names a, but rule 1 matches it first and wins"]));
}

#[test]
fn every_example_loads_with_paths_that_start_at_its_folder() {
    let issued = rcgen::generate_simple_self_signed(["kdedup.example.com".to_owned()]).unwrap();
    let examples: Vec<_> =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("config")).unwrap().collect();
    assert!(!examples.is_empty());
    for example in examples.into_iter().map(|entry| entry.unwrap().path()) {
        let findings = Folder::new()
            .with("etc/k.toml", fs::read(&example).unwrap())
            .with("etc/ca.pem", issued.cert.pem())
            .with("etc/proxy.pem", issued.cert.pem())
            .with("etc/proxy.key", issued.signing_key.serialize_pem())
            .with("etc/kafka-password", "password\n")
            .with("etc/valkey-password", "password\n")
            .with("etc/admin-token", "token\n")
            .run("check --offline --json --config etc/k.toml");
        assert_eq!(findings.json()["warnings"], json!([]), "{}", example.display());
    }
}

#[test]
fn an_address_where_nothing_answers_is_a_failure() {
    // Bound but not listening, so that nobody else can take the port.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    for command in ["status", "forget --topic a"] {
        Folder::new().run(&format!("{command} --admin {address}")).assert_fails(1, "is it running");
    }
    let check = Folder::new().run(&format!("check --json --upstream {address}"));
    let findings: Value = serde_json::from_str(&check.stdout).unwrap();
    assert_eq!((check.status, &findings["ok"]), (1, &json!(false)));
    assert!(check.stderr.contains(&address.to_string()), "{}", check.stderr);
}

#[test]
fn help_has_examples_and_completions_know_the_flags() {
    for command in ["", "run", "check", "status", "forget", "completions"] {
        assert!(Folder::new().run(&format!("{command} --help")).stdout.contains("Examples:"), "{command}");
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(Folder::new().run(&format!("completions {shell}")).stdout.contains("state-dir"), "{shell}");
    }
}

#[test]
fn every_flag_of_run_is_in_the_manual() {
    let (help, manual) = (Folder::new().run("run --help").stdout, include_str!("../docs/configuration.md"));
    let flags: Vec<_> =
        help.split_whitespace().filter(|word| word.starts_with("--") && *word != "--help").collect();
    assert!(flags.contains(&"--upstream"));
    assert_eq!(Vec::from_iter(flags.iter().filter(|flag| !manual.contains(&format!("`{flag}`")))), [&""; 0]);
}
