//! `kdedup check`: what would go wrong, or surprise, if these settings were run.

mod cluster;
mod records;
mod topics;

use std::path::Path;

use anyhow::ensure;
use rustix::fs::Access;
use serde::Serialize;

use super::output::{self, printable, table};
use super::settings::{Flags, Settings};
use crate::admin::status::RuleStatus;

const EXAMPLES: &str = "\
Examples:
  kdedup check --upstream localhost:9092 --topic 'orders.*' --window 1h
  kdedup check --config kdedup.toml --offline

Warnings leave the exit status at 0.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Stop after validating; do not contact the cluster
    #[arg(long)]
    offline: bool,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Default, Serialize)]
struct Findings {
    ok: bool,
    /// What clients use as their bootstrap server.
    listen: String,
    rules: Vec<RuleStatus>,
    cluster_id: Option<String>,
    #[serde(skip)]
    cluster_answered: bool,
    upstream_tls: bool,
    brokers: Vec<cluster::Broker>,
    topics: Vec<topics::Topic>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let settings = Settings::load(&arguments.flags)?;
    let mut findings = Findings {
        listen: settings.listen.address().to_string(),
        rules: RuleStatus::all(&settings.rules),
        upstream_tls: settings.upstream.tls.is_some(),
        warnings: settings.warnings.clone(),
        ..Findings::default()
    };
    if !arguments.offline {
        check_paths(&settings, &mut findings);
        super::block_on(cluster::check(&settings, &mut findings))?;
        if let Some(valkey) = &settings.state.valkey {
            match super::block_on(super::shared_store::check(
                &settings,
                valkey,
                findings.cluster_id.as_deref(),
                findings.cluster_answered,
            ))? {
                Ok(warning) => findings.warnings.extend(warning),
                Err(error) => findings.errors.push(format!("{error:#}")),
            }
        }
    }
    findings.ok = findings.errors.is_empty();
    if arguments.json {
        output::print_json(&findings)?
    } else {
        output::print(&findings.text())?
    }
    ensure!(findings.ok, "{}", findings.errors.join("\n"));
    Ok(())
}

/// Only warnings: the service may well run as another user than this command.
fn check_paths(settings: &Settings, findings: &mut Findings) {
    let can_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    let absolute = |path| std::path::absolute(path).unwrap_or_default();
    let dir = absolute(&settings.state.dir);
    let nearest = dir.ancestors().find(|path| path.exists());
    if settings.state.valkey.is_none() && !nearest.is_some_and(|path| path.is_dir() && can_write(path)) {
        findings.warnings.push(format!("this user cannot keep state in {}", dir.display()));
    }
    if let Some(file) = settings.audit.as_ref().map(|audit| absolute(&audit.file))
        && (file.is_dir() || !can_write(file.parent().filter(|_| !file.exists()).unwrap_or(&file)))
    {
        findings.warnings.push(format!("this user cannot write the audit file {}", file.display()));
    }
}

impl Findings {
    fn text(&self) -> String {
        let mut sections =
            vec![format!("The settings are valid. The proxy would listen on {}.\n", self.listen)];
        if !self.rules.is_empty() {
            sections.push(super::status::rules_table(&self.rules));
        }
        if self.cluster_answered {
            let id = self.cluster_id.as_deref().unwrap_or("without an id");
            let transport = if self.upstream_tls { "TLS" } else { "plain TCP" };
            sections.push(format!(
                "Cluster {}, over {transport}:\n{}",
                printable(id),
                cluster::text(&self.brokers)
            ));
        }
        if !self.topics.is_empty() {
            sections
                .push(table(["TOPIC", ">PARTITIONS", "RULE"], self.topics.iter().map(topics::Topic::row)));
        }
        sections.push(super::status::warning_lines(&self.warnings));
        sections.join("\n")
    }
}
