//! The flags and their variables. They stay text here, and get the same checks as the file's keys.

use std::path::Path;

use clap::{Args, ValueHint};

use super::rules::FLAGS;
use super::sources::{SettingsError, Sources, Value};

/// The flags of `run` and `check`.
#[derive(Args, Clone, Debug, Default)]
pub struct Flags {
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    upstream: UpstreamFlags,

    /// A topic or * pattern to deduplicate; repeatable. Replaces the file's rules
    #[arg(long, env = "KDEDUP_TOPIC", value_name = "PATTERN", help_heading = "Rule")]
    topic: Vec<String>,
    /// What makes two records the same: key, value, header:NAME, json:/pointer, json-except:/a,/b;
    /// for Avro and Protobuf too, field:/pointer, field-except:/a,/b; or several joined by + [default: key]
    #[arg(long, env = "KDEDUP_IDENTITY", help_heading = "Rule")]
    identity: Option<String>,
    /// Which twins count. any: one anywhere in the window. latest: only the last record of the same key,
    /// which keeps compacted topics and changelogs right [default: any]
    #[arg(long = "match", env = "KDEDUP_MATCH", value_name = "TWINS", help_heading = "Rule")]
    matching: Option<String>,
    /// What a batch that lost duplicates is told. exact: no offsets. aligned: offsets that end at the
    /// partition's last, for Kafka Streams and others that use it as a mark [default: exact]
    #[arg(long, env = "KDEDUP_OFFSETS", value_name = "KIND", help_heading = "Rule")]
    offsets: Option<String>,
    /// How long an identity is remembered [default: 10m]
    #[arg(long, env = "KDEDUP_WINDOW", value_name = "DURATION", help_heading = "Rule")]
    window: Option<String>,
    /// written, or seen: each duplicate extends the window [default: written]
    #[arg(long, env = "KDEDUP_WINDOW_FROM", value_name = "START", help_heading = "Rule")]
    window_from: Option<String>,
    /// Where a record's twin may be: topic or partition [default: topic]
    #[arg(long, env = "KDEDUP_SCOPE", help_heading = "Rule")]
    scope: Option<String>,
    /// drop; tag adds the header kdedup-duplicate: true; observe only counts [default: drop]
    #[arg(long, env = "KDEDUP_ACTION", help_heading = "Rule")]
    action: Option<String>,
    /// The most of --memory that the rule's topics may take together [default: off]
    #[arg(long, env = "KDEDUP_RULE_MEMORY", value_name = "SIZE", help_heading = "Rule")]
    rule_memory: Option<String>,
    #[command(flatten)]
    schemas: SchemaFlags,

    /// The bootstrap address for clients. Broker N is served on this port + 1 + N [default: 127.0.0.1:19092]
    #[arg(long, env = "KDEDUP_LISTEN", value_name = "HOST:PORT", help_heading = "Listening")]
    listen: Option<String>,
    /// The host that clients are given; required with a wildcard address [default: the listen host]
    #[arg(long, env = "KDEDUP_ADVERTISE", value_name = "HOST", help_heading = "Listening")]
    advertise: Option<String>,
    /// Broker ids that take consecutive ports, such as 1-3,100001-100003
    #[arg(long, env = "KDEDUP_NODES", value_name = "RANGES", help_heading = "Listening")]
    nodes: Option<String>,
    /// Expect a balancer's PROXY protocol header on every connection [default: false]
    #[arg(long, env = "KDEDUP_PROXY_PROTOCOL", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = "Listening")]
    proxy_protocol: Option<String>,

    /// The embedded store's folder [default: kdedup-state]
    #[arg(long, env = "KDEDUP_STATE_DIR", value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "State")]
    state_dir: Option<String>,
    /// The window's limit; memory is taken as it fills [default: 1GiB]
    #[arg(long, env = "KDEDUP_MEMORY", value_name = "SIZE", help_heading = "State")]
    memory: Option<String>,
    /// The limit of identities on disk. With it, what --memory cannot hold is still known [default: off]
    #[arg(long, env = "KDEDUP_DISK", value_name = "SIZE", help_heading = "State")]
    disk: Option<String>,
    /// A shared store's URL, in place of the embedded one
    #[arg(long, env = "KDEDUP_VALKEY", value_name = "URL", hide_env_values = true, help_heading = "State")]
    valkey: Option<String>,
    /// While the shared store is away: forward or refuse [default: forward]
    #[arg(long, env = "KDEDUP_ON_OUTAGE", value_name = "POLICY", help_heading = "State")]
    on_outage: Option<String>,
    /// Start although the running replicas have other rules, to change them by a rolling restart
    #[arg(long, env = "KDEDUP_CHANGE_RULES", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = "State")]
    change_rules: Option<String>,
    /// Whether to fill the window from the log at start-up [default: true]
    #[arg(long, env = "KDEDUP_WARM", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = "State")]
    warm: Option<String>,
    /// How much further back than one window warming reads [default: 0s]
    #[arg(long, env = "KDEDUP_WARM_LOOKBACK", value_name = "DURATION", help_heading = "State")]
    warm_lookback: Option<String>,
    /// Whether to learn what is written past the running proxy [default: if the log is read at start]
    #[arg(long, env = "KDEDUP_FOLLOW", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = "State")]
    follow: Option<String>,

    #[command(flatten)]
    admin: AdminFlags,
    /// Append a line of JSON to this file for each dropped or tagged record
    #[arg(long, env = "KDEDUP_AUDIT", value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Operations")]
    audit: Option<String>,
    /// Reload when the settings file changes, or a certificate or secret that it names [default: false]
    #[arg(long, env = "KDEDUP_WATCH", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", help_heading = "Operations")]
    watch: Option<String>,
    /// text or json [default: text]
    #[arg(long, env = "KDEDUP_LOG_FORMAT", value_name = "FORMAT", help_heading = "Operations")]
    log_format: Option<String>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, env = "KDEDUP_LOG_LEVEL", value_name = "LEVEL", help_heading = "Operations")]
    log_level: Option<String>,
    /// Threads that serve connections [default: one for each core]
    #[arg(long, env = "KDEDUP_THREADS", value_name = "COUNT", help_heading = "Operations")]
    threads: Option<String>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct ConfigFlag {
    /// A TOML file. Flags override KDEDUP_* variables, which override the file
    #[arg(long, short, env = "KDEDUP_CONFIG", value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<String>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct UpstreamFlags {
    /// The cluster's bootstrap list. An SSL:// or SASL_SSL:// prefix turns TLS on
    #[arg(long, env = "KDEDUP_UPSTREAM", value_name = "HOST:PORT,...", alias = "bootstrap-server")]
    upstream: Option<String>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct SchemaFlags {
    /// A registry with Confluent's API, for field: and field-except:
    #[arg(
        long,
        env = "KDEDUP_SCHEMA_REGISTRY",
        value_name = "URL",
        hide_env_values = true,
        help_heading = "Schemas"
    )]
    schema_registry: Option<String>,
    /// An .avsc or .proto file, for values that have no registry's prefix or header
    #[arg(long, env = "KDEDUP_SCHEMA", value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Schemas")]
    schema: Option<String>,
    /// The message that the values are, if the .proto file has several
    #[arg(long, env = "KDEDUP_MESSAGE", value_name = "NAME", help_heading = "Schemas")]
    message: Option<String>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct AdminFlags {
    /// The address of the status page, /metrics, /livez and /readyz [default: 127.0.0.1:9644]
    #[arg(long, env = "KDEDUP_ADMIN", value_name = "HOST:PORT", help_heading = "Operations")]
    admin: Option<String>,
    /// A file with the token that `forget` must show; or put the token in KDEDUP_ADMIN_TOKEN
    #[arg(long, env = "KDEDUP_ADMIN_TOKEN_FILE", value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Operations")]
    admin_token_file: Option<String>,
}

impl Flags {
    pub fn sources(&self) -> Result<Sources, SettingsError> {
        let mut sources = self.config.sources()?;
        self.upstream.apply(&mut sources);
        self.admin.apply(&mut sources);
        self.schemas.apply(&mut sources);
        let topics = (!self.topic.is_empty()).then(|| self.topic.join(","));
        for (flag, name, value) in [
            ("topic", "topics", &topics),
            ("identity", "identity", &self.identity),
            ("match", "match", &self.matching),
            ("offsets", "offsets", &self.offsets),
            ("window", "window", &self.window),
            ("window-from", "window_from", &self.window_from),
            ("scope", "scope", &self.scope),
            ("action", "action", &self.action),
            ("rule-memory", "memory", &self.rule_memory),
        ] {
            apply(&mut sources, flag, &format!("{FLAGS}.{name}"), value);
        }
        for (flag, key, value) in [
            ("listen", "listen.address", &self.listen),
            ("advertise", "listen.advertise", &self.advertise),
            ("nodes", "listen.nodes", &self.nodes),
            ("proxy-protocol", "listen.proxy_protocol", &self.proxy_protocol),
            ("watch", "reload.watch", &self.watch),
            ("state-dir", "state.dir", &self.state_dir),
            ("memory", "state.memory", &self.memory),
            ("disk", "state.disk", &self.disk),
            ("valkey", "state.valkey", &self.valkey),
            ("on-outage", "state.on_outage", &self.on_outage),
            ("change-rules", "state.change_rules", &self.change_rules),
            ("warm", "warm.enabled", &self.warm),
            ("warm-lookback", "warm.lookback", &self.warm_lookback),
            ("follow", "warm.follow", &self.follow),
            ("audit", "audit.file", &self.audit),
            ("log-format", "log.format", &self.log_format),
            ("log-level", "log.level", &self.log_level),
            ("threads", "limits.threads", &self.threads),
        ] {
            apply(&mut sources, flag, key, value);
        }
        Ok(sources)
    }
}

impl ConfigFlag {
    pub fn sources(&self) -> Result<Sources, SettingsError> {
        let file = self.config.as_deref().filter(|path| !is_unset("config", path));
        Sources::open(file.map(Path::new))
    }
}

impl UpstreamFlags {
    pub fn apply(&self, sources: &mut Sources) {
        apply(sources, "upstream", "upstream.bootstrap", &self.upstream);
    }
}

impl SchemaFlags {
    pub fn apply(&self, sources: &mut Sources) {
        apply(sources, "schema-registry", "schema_registry.url", &self.schema_registry);
        apply(sources, "schema", &format!("{FLAGS}.schema"), &self.schema);
        apply(sources, "message", &format!("{FLAGS}.message"), &self.message);
    }
}

impl AdminFlags {
    pub fn apply(&self, sources: &mut Sources) {
        apply(sources, "admin", "admin.address", &self.admin);
        apply(sources, "admin-token-file", "admin.token_file", &self.admin_token_file);
    }
}

/// Overrides `key` with the value of `--flag`, which clap may have taken from its variable.
pub fn apply(sources: &mut Sources, flag: &str, key: &str, value: &Option<String>) {
    if let Some(text) = value.as_ref().filter(|text| !is_unset(flag, text)) {
        let name = variable_holding(flag, text).unwrap_or(format!("--{flag}"));
        sources.set(key, Value::Text(text.clone()), name);
    }
}

/// Deployment templates leave variables empty that they have no value for.
fn is_unset(flag: &str, text: &str) -> bool {
    text.is_empty() && variable_holding(flag, text).is_some()
}

fn variable_holding(flag: &str, text: &str) -> Option<String> {
    let variable = format!("KDEDUP_{}", flag.to_ascii_uppercase().replace('-', "_"));
    std::env::var(&variable).is_ok_and(|held| held == text).then_some(variable)
}
