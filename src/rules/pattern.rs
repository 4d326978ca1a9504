//! Topic names with `*` wildcards.

use std::fmt;
use std::str::FromStr;

use wildcard::Wildcard;

/// Kafka's limit on a topic's name.
const NAME_LEN_MAX: usize = 249;

/// A topic's name, in which `*` stands for any run of characters. A dot is only a dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("a topic's name cannot be empty")]
    Empty,
    #[error("a topic's name has at most {NAME_LEN_MAX} characters")]
    TooLong,
    #[error("{0:?} cannot be in a topic's name: use letters, digits, '.', '_', '-' and the wildcard '*'")]
    Character(char),
}

impl Pattern {
    pub fn matches(&self, topic: &str) -> bool {
        if let Some(name) = self.literal() {
            return name == topic;
        }
        // The library's other special characters, `?` and `\`, cannot be in a pattern.
        let found =
            Wildcard::new(self.0.as_bytes()).is_ok_and(|wildcard| wildcard.is_match(topic.as_bytes()));
        found && !is_internal(topic)
    }

    /// The one topic that it names, unless it has a wildcard.
    pub fn literal(&self) -> Option<&str> {
        (!self.0.contains('*')).then_some(&self.0)
    }
}

/// Kafka and Kafka Streams repeat keys in these topics on purpose.
fn is_internal(topic: &str) -> bool {
    topic.starts_with("__") || topic.ends_with("-changelog") || topic.ends_with("-repartition")
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !"._-*".contains(c)) {
            Some(character) => Err(PatternError::Character(character)),
            None if text.is_empty() => Err(PatternError::Empty),
            None if text.len() > NAME_LEN_MAX => Err(PatternError::TooLong),
            None => Ok(Self(text.to_owned())),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_any_run_but_no_internal_topic() {
        for (pattern, topic, expected) in [
            ("orders", "orders", true),
            ("orders", "orders2", false),
            ("payments.*", "payments.eu", true),
            ("payments.*", "payments.", true),
            ("payments.*", "payments-eu", false),
            ("*.eu", "payments.eu", true),
            ("a*b*c*d", "a-c-b-c-d", true),
            ("a*b*c*d", "a-c-b-d", false),
            ("ab*ba", "aba", false),
            ("**", "x", true),
            ("*", "__consumer_offsets", false),
            ("app-*", "app-store-changelog", false),
            ("*-repartition", "app-repartition", false),
            ("app-store-changelog", "app-store-changelog", true),
        ] {
            assert_eq!(pattern.parse::<Pattern>().unwrap().matches(topic), expected, "{pattern} on {topic}");
        }
    }

    #[test]
    fn what_no_topic_could_be_called_is_an_error() {
        assert_eq!(" ".parse::<Pattern>(), Err(PatternError::Empty));
        assert_eq!("^orders$".parse::<Pattern>(), Err(PatternError::Character('^')));
        assert_eq!("a".repeat(250).parse::<Pattern>(), Err(PatternError::TooLong));
    }
}
