//! The file, variables and flags merged into one map of dotted keys, each knowing where it came from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Files;
use super::values::nearest;
use crate::cli::output::printable;

const FILE_BYTES_MAX: u64 = 16 << 20;
/// The paths whose changes call for no reload.
const CHANGE_BY_THEMSELVES: [&str; 3] = ["state.dir", "audit.file", "upstream.sasl.token_file"];

/// Reading a key notes any problem and goes on, so that all of them are reported together.
/// A key that nobody reads is unknown.
#[derive(Default)]
pub struct Sources {
    entries: BTreeMap<String, Entry>,
    asked: BTreeSet<String>,
    problems: Vec<(Origin, String)>,
    pub files: Files,
}

struct Entry {
    value: Value,
    origin: Origin,
}

#[derive(Clone)]
pub enum Value {
    /// Numbers and booleans too: flags make no difference between them.
    Text(String),
    List(Vec<String>),
    Table,
    /// This many `[[key]]` tables, found at `key.0`, `key.1` and so on.
    Tables(usize),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    File {
        path: PathBuf,
        line: usize,
    },
    /// A flag or a variable.
    Named(String),
    Default,
}

/// Everything that is wrong with the settings, a line each.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct SettingsError(Vec<String>);

impl SettingsError {
    pub fn new(problem: impl Display) -> Self {
        Self(vec![printable(&problem.to_string())])
    }
}

impl Sources {
    pub fn open(file: Option<&Path>) -> Result<Self, SettingsError> {
        let mut sources = Self::default();
        let Some(path) = file else { return Ok(sources) };
        sources.files.add(path);
        let text = read_text(path).map_err(SettingsError::new)?;
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let origin =
            |at| Origin::File { path: path.to_owned(), line: 1 + line_ends.partition_point(|&end| end < at) };
        let table = DeTable::parse(&text).map_err(|error| {
            let at = error.span().unwrap_or_default().start;
            SettingsError::new(format!("{}{}{}", origin(at), error.message(), look_alike(&text, at)))
        })?;
        sources.add_table("", table.get_ref(), &origin);
        Ok(sources)
    }

    fn add_table(&mut self, prefix: &str, table: &DeTable, origin: &impl Fn(usize) -> Origin) {
        for (name, value) in table {
            let (start, name) = (name.span().start, name.get_ref());
            let key =
                if name.contains('.') { format!("{prefix}{name:?}") } else { format!("{prefix}{name}") };
            self.add(key, value.get_ref(), origin(start), origin);
        }
    }

    fn add(&mut self, key: String, value: &DeValue, at: Origin, origin: &impl Fn(usize) -> Origin) {
        let value = match value {
            DeValue::Table(table) => {
                self.add_table(&format!("{key}."), table, origin);
                Value::Table
            }
            DeValue::Array(items) => match items.iter().map(Spanned::get_ref).map(scalar).collect() {
                Some(texts) => Value::List(texts),
                None => {
                    for (index, item) in items.iter().enumerate() {
                        self.add(format!("{key}.{index}"), item.get_ref(), origin(item.span().start), origin);
                    }
                    Value::Tables(items.len())
                }
            },
            other => Value::Text(scalar(other).unwrap_or_default()),
        };
        self.entries.insert(key, Entry { value, origin: at });
    }

    /// Overrides a key with what the flag or variable called `name` says.
    pub fn set(&mut self, key: &str, value: Value, name: String) {
        self.entries.insert(key.to_owned(), Entry { value, origin: Origin::Named(name) });
    }

    pub fn is_overridden(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|entry| matches!(entry.origin, Origin::Named(_)))
    }

    /// Whether the key is set, or any key below it.
    pub fn has(&self, key: &str) -> bool {
        self.entries.keys().any(|found| found == key || is_below(found, key))
    }

    /// `None` if the key is not set, or its value is wrong.
    pub fn value<T>(&mut self, key: &str, parse: impl FnOnce(Value) -> Result<T, String>) -> Option<T> {
        self.asked.insert(key.to_owned());
        let value = self.entries.get(key)?.value.clone();
        parse(value).map_err(|problem| self.reject(key, problem)).ok()
    }

    pub fn get<T, E: Display>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        self.value(key, |value| match value {
            Value::Text(text) => parse(text.trim()).map_err(|error| error.to_string()),
            Value::List(_) | Value::Tables(_) => Err("expected one value, not a list".to_owned()),
            Value::Table => Err("expected a value, not a table".to_owned()),
        })
    }

    pub fn parsed<T: FromStr<Err: Display>>(&mut self, key: &str) -> Option<T> {
        self.get(key, str::parse)
    }

    /// A TOML list, or text with commas between the items.
    pub fn list<T: FromStr<Err: Display>>(&mut self, key: &str) -> Option<Vec<T>> {
        self.value(key, |value| {
            let text = value.joined()?;
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            items.map(|item| item.parse().map_err(|error: T::Err| error.to_string())).collect()
        })
    }

    /// A relative path in the file starts at the file's folder.
    pub fn path(&mut self, key: &str) -> Option<PathBuf> {
        let path = self.get(key, |text| match text.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => Ok(home.join(rest)),
            None if text.is_empty() => Err("the path is empty"),
            None => Ok(PathBuf::from(text)),
        })?;
        let path = match &self.entries.get(key)?.origin {
            Origin::File { path: file, .. } => file.parent()?.join(path),
            _ => path,
        };
        if !CHANGE_BY_THEMSELVES.contains(&key) {
            self.files.add(&path);
        }
        Some(path)
    }

    /// The contents of the file that the key names, less the line break at its end.
    pub fn secret(&mut self, key: &str) -> Option<String> {
        let path = self.path(key)?;
        let secret = read_text(&path).and_then(|text| match text.trim_end_matches(['\r', '\n']) {
            "" => Err(format!("{} is empty", path.display())),
            secret => Ok(secret.to_owned()),
        });
        secret.map_err(|problem| self.reject(key, problem)).ok()
    }

    /// Notes a problem for each of these keys that the table lacks.
    pub fn require(&mut self, table: &str, names: &[&str]) {
        for name in names {
            if !self.has(&format!("{table}.{name}")) {
                self.reject(table, format!("`{name}` is missing"));
            }
        }
    }

    /// Notes a problem at the key, or at the nearest key below it.
    pub fn reject(&mut self, key: &str, problem: impl Display) {
        let entry = self.entries.iter().find(|(found, _)| *found == key || is_below(found, key));
        self.problems.push(match entry.map_or(Origin::Default, |(_, entry)| entry.origin.clone()) {
            origin @ Origin::File { .. } => (origin, format!("{}: {problem}", shown(key))),
            origin => (origin, problem.to_string()),
        });
    }

    /// For a command that has read every key that exists.
    pub fn reject_unknown_keys(&mut self) {
        let asked = std::mem::take(&mut self.asked);
        let tables: BTreeSet<&str> =
            asked.iter().flat_map(|key| key.match_indices('.').map(|(at, _)| &key[..at])).collect();
        let known = || tables.iter().copied().chain(asked.iter().map(String::as_str));
        let mut unknown = Vec::new();
        for (key, entry) in self.entries.iter().filter(|(key, _)| !asked.contains(*key)) {
            let (table, name) = split(key);
            if tables.contains(key.as_str()) {
                if !matches!(entry.value, Value::Table) {
                    unknown.push((key.clone(), format!("expected a table, as in [{}]", shown(key))));
                }
            } else if table.is_empty()
                || (tables.contains(table) && !asked.contains(table) && self.is_table(table))
            {
                let beside = known().map(split).filter(|(other, _)| *other == table).map(|(_, name)| name);
                let elsewhere = known().find(|other| split(other).1 == name).map(shown);
                let hint = match (nearest(name, beside.clone()), elsewhere) {
                    (Some(likely), _) => format!("did you mean `{likely}`?"),
                    (None, Some(place)) => format!("did you mean `{place}`?"),
                    (None, None) => {
                        format!("expected {}", Vec::from_iter(beside.collect::<BTreeSet<_>>()).join(", "))
                    }
                };
                unknown.push((key.clone(), format!("unknown key; {hint}")));
            }
        }
        unknown.into_iter().for_each(|(key, problem)| self.reject(&key, problem));
    }

    fn is_table(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|entry| matches!(entry.value, Value::Table))
    }

    /// `read` may be `None` only if a problem has been noted.
    pub fn finish<T>(mut self, read: Option<T>) -> Result<T, SettingsError> {
        self.problems.sort();
        self.problems.dedup();
        let lines = self.problems.iter().map(|(origin, problem)| printable(&format!("{origin}{problem}")));
        read.filter(|_| self.problems.is_empty()).ok_or_else(|| SettingsError(lines.collect()))
    }
}

impl Value {
    pub fn joined(self) -> Result<String, String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::List(items) => Ok(items.join(",")),
            Self::Table | Self::Tables(_) => Err(r#"expected a list of texts, as in ["a", "b"]"#.to_owned()),
        }
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line } => write!(f, "{}:{line}: ", path.display()),
            Self::Named(name) => write!(f, "{name}: "),
            Self::Default => Ok(()),
        }
    }
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES_MAX).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64 == FILE_BYTES_MAX {
        return Err(format!("{} is too large to be settings", path.display()));
    }
    match str::from_utf8(&bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            Err(format!("{}:{line}: the text is not UTF-8; save the file as UTF-8", path.display()))
        }
    }
}

/// Text pasted from a page has spaces and quotes that only look like TOML's. The line itself is
/// never shown, as it may hold a password.
fn look_alike(text: &str, at: usize) -> String {
    let start = text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let mut line = text[start..].chars().take_while(|&c| c != '\n' && c != '#');
    let found = line.find(|c| !c.is_ascii() && !c.is_alphanumeric());
    found
        .map(|c| format!("; this line has the character U+{:04X}, so retype it", u32::from(c)))
        .unwrap_or_default()
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

fn is_below(key: &str, table: &str) -> bool {
    key.strip_prefix(table).is_some_and(|rest| rest.starts_with('.'))
}

/// The table and the name in it. A quoted name may hold dots.
fn split(key: &str) -> (&str, &str) {
    let unquoted = key.split('"').next().unwrap_or(key);
    unquoted.rfind('.').map_or(("", key), |at| (&key[..at], &key[at + 1..]))
}

/// Without the rule's position, which the line number gives better.
fn shown(key: &str) -> String {
    match key.splitn(3, '.').collect::<Vec<_>>()[..] {
        ["rule", _] => "rule".to_owned(),
        ["rule", _, name] => format!("rule.{name}"),
        _ => key.to_owned(),
    }
}
