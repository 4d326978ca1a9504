//! Turns an identity as an operator types it into the fingerprints that it can stand for.

use super::identity::Part;
use super::pointer::Pointer;
use super::value::{NoRegistry, Selection, Values};
use super::{Identified, Identifier, Match, Rule};
use crate::wire::record::{self, Records};

/// Each field has up to three readings, and they multiply.
const READINGS_MAX: usize = 256;

/// What was typed for one record.
#[derive(Clone, Copy, Debug)]
pub struct Typed<'a> {
    /// One for each part of the rule's identity, in its order.
    pub parts: &'a [Vec<u8>],
    /// Where the key is not a part.
    pub key: Option<&'a [u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TypedError {
    #[error("the identity {identity:?} has {wanted} part(s), and {given} were given; repeat --id for each")]
    Parts { identity: String, wanted: usize, given: usize },
    #[error("an empty value is no identity")]
    Empty,
    #[error("under match = \"latest\" an identity belongs to its record's key; add --key")]
    NoKey,
}

impl Typed<'_> {
    /// The likeliest comes first. Text does not say whether `42` is a string or a number, so both are among them.
    pub fn readings(&self, rule: &Rule, partition: i32, seed: u64) -> Result<Vec<Identified>, TypedError> {
        let parts = rule.identity.parts();
        if parts.len() != self.parts.len() {
            let (identity, wanted, given) = (rule.identity.to_string(), parts.len(), self.parts.len());
            return Err(TypedError::Parts { identity, wanted, given });
        }
        if self.parts.iter().any(Vec::is_empty) {
            return Err(TypedError::Empty);
        }
        let key = parts.iter().position(|part| *part == Part::Key).map(|at| &self.parts[at][..]).or(self.key);
        if key.is_none() && rule.matching == Match::Latest {
            return Err(TypedError::NoKey);
        }
        let mut readings = vec![Vec::new()];
        for (part, typed) in parts.iter().zip(self.parts) {
            let forms = forms(part, typed);
            let longer = readings
                .iter()
                .flat_map(|start| forms.iter().map(|form| [start, &[form.clone()][..]].concat()));
            readings = longer.take(READINGS_MAX).collect();
        }
        let identifier = Identifier::new(rule, &NoRegistry, partition, seed);
        Ok(readings.iter().map(|parts| identifier.identify_parts(parts, key)).collect())
    }
}

/// The bytes that a record could have for a part. The last is the text itself, which for a field is the
/// canonical form that the audit trail shows.
fn forms(part: &Part, typed: &[u8]) -> Vec<Vec<u8>> {
    let mut forms = match part {
        Part::Key | Part::Value | Part::Header(_) => Vec::new(),
        Part::Json(pointer) | Part::Field(pointer) if !pointer.0.is_empty() => {
            let string = str::from_utf8(typed).ok().and_then(|text| serde_json::to_vec(text).ok());
            string.into_iter().chain(as_json_field(typed)).collect()
        }
        _ => Vec::from_iter(as_whole_value(part, typed)),
    };
    forms.push(typed.to_vec());
    forms.dedup();
    forms
}

fn as_json_field(typed: &[u8]) -> Option<Vec<u8>> {
    let (first, mut form): (Pointer, _) = ("/0".parse().ok()?, Vec::new());
    let selection = Selection { path: &first.0, except: &[] };
    Values::new(None, &NoRegistry).write_json(&[b"[", typed, b"]"].concat(), selection, &mut form)?;
    Some(form)
}

fn as_whole_value(part: &Part, typed: &[u8]) -> Option<Vec<u8>> {
    let (mut bytes, mut form) = (Vec::new(), Vec::new());
    record::encode(0, None, Some(typed), &[], &mut bytes);
    let record = Records::new(&bytes).next()?.ok()?;
    super::identifier::append_part(part, &record, &mut Values::new(None, &NoRegistry), &mut form).ok()?;
    Some(form)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Scope;

    const VALUE: &[u8] = br#"{"id": "e\u0031", "n": 42, "s": "42", "o": {"b": 1, "a": [true]}, "at": 7}"#;

    fn readings(rule: &Rule, parts: &[&str], key: Option<&[u8]>) -> Result<Vec<Identified>, TypedError> {
        let parts: Vec<_> = parts.iter().map(|part| part.as_bytes().to_vec()).collect();
        Typed { parts: &parts, key }.readings(rule, 3, 9)
    }

    #[test]
    fn what_is_typed_has_the_fingerprints_of_its_record() {
        let mut bytes = Vec::new();
        record::encode(0, Some(b"k"), Some(VALUE), &[(b"h", Some(b"x y"))], &mut bytes);
        let record = Records::new(&bytes).next().unwrap().unwrap();
        let later = r#"{"at": 8, "id": "e1", "n": 42, "s": "42", "o": {"a": [true], "b": 1}}"#;
        for (identity, parts) in [
            ("key", &["k"][..]),
            ("value", &[str::from_utf8(VALUE).unwrap()]),
            ("header:h", &["x y"]),
            ("json:/id", &["e1"]),
            ("json:/id", &["\"e1\""]),
            ("field:/n", &["42"]),
            ("json:/s", &["42"]),
            ("json:/o", &[r#"{ "a": [true], "b": 1 }"#]),
            ("json-except:/at", &[later]),
            ("field-except:/at", &[later]),
            ("json:/n+key+header:h+field:/s", &["42", "k", "x y", "42"]),
        ] {
            for (matching, scope) in [(Match::Any, Scope::Topic), (Match::Latest, Scope::Partition)] {
                let rule = Rule { identity: identity.parse().unwrap(), matching, scope, ..Rule::default() };
                let expected = Identifier::new(&rule, &NoRegistry, 3, 9).identify(&record);
                assert!(readings(&rule, parts, Some(b"k")).unwrap().contains(&expected), "{identity}");
                let other: Vec<_> = parts.iter().map(|_| "43").collect();
                assert!(!readings(&rule, &other, Some(b"k")).unwrap().contains(&expected), "{identity}");
            }
        }
    }

    #[test]
    fn what_cannot_be_an_identity_is_named() {
        let rule = Rule { identity: "header:h".parse().unwrap(), matching: Match::Latest, ..Rule::default() };
        assert_eq!(readings(&rule, &["a"], None), Err(TypedError::NoKey));
        assert_eq!(readings(&rule, &[""], Some(b"k")), Err(TypedError::Empty));
        assert!(matches!(
            readings(&rule, &["a", "b"], None),
            Err(TypedError::Parts { wanted: 1, given: 2, .. })
        ));
    }
}
