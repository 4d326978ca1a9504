//! What makes two records the same, as users write it.

use std::fmt;
use std::str::FromStr;

use super::pointer::Pointer;
use super::{IdentityError, schema_headers};

/// One or more parts, all of which must be equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Key,
    Value,
    Header(String),
    Json(Pointer),
    /// Sorted, so that listing the same fields in another order keeps the window.
    JsonExcept(Vec<Pointer>),
    /// As those two, but the value may also be Avro or Protobuf.
    Field(Pointer),
    FieldExcept(Vec<Pointer>),
}

impl Identity {
    /// Takes each text as one part, so a `+` in it is an ordinary character.
    pub fn from_parts<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Result<Self, IdentityError> {
        let mut parts = Vec::new();
        for text in texts {
            let part = text.as_ref().parse()?;
            if !parts.contains(&part) {
                parts.push(part);
            }
        }
        if parts.is_empty() { Err(IdentityError::Empty) } else { Ok(Self(parts)) }
    }

    /// Whether it is the key alone, which tombstones make the window forget.
    pub fn is_key(&self) -> bool {
        self.0 == [Part::Key]
    }

    /// Whether a header takes part, which makes a tombstone an event like any other.
    pub fn has_header(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Header(_)))
    }

    pub fn parses_value(&self) -> bool {
        self.uses_schemas() || self.0.iter().any(|part| matches!(part, Part::Json(_) | Part::JsonExcept(_)))
    }

    pub fn uses_schemas(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Field(_) | Part::FieldExcept(_)))
    }

    pub(super) fn parts(&self) -> &[Part] {
        &self.0
    }
}

impl Part {
    /// The headers that name the schema of what it compares, if a schema counts for it. A chosen
    /// field is the same field under a newer schema.
    pub(super) fn schema_headers(&self) -> Option<&'static schema_headers::Names> {
        match self {
            Self::Key => Some(schema_headers::OF_KEY),
            Self::Value | Self::JsonExcept(_) => Some(schema_headers::OF_VALUE),
            Self::Json(pointer) if pointer.0.is_empty() => Some(schema_headers::OF_VALUE),
            Self::Json(_) | Self::Header(_) => None,
            // Their reading takes in a record's type, which stays when its schema evolves.
            Self::Field(_) | Self::FieldExcept(_) => None,
        }
    }
}

impl Default for Identity {
    fn default() -> Self {
        Self(vec![Part::Key])
    }
}

/// Parts are joined by `+`. Inside one, `\+` is a plus and `\\` a backslash.
impl FromStr for Identity {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        let (mut parts, mut part) = (Vec::new(), String::new());
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '+' => parts.push(std::mem::take(&mut part)),
                '\\' => part.push(characters.next_if(|next| matches!(next, '+' | '\\')).unwrap_or('\\')),
                _ => part.push(character),
            }
        }
        parts.push(part);
        Self::from_parts(parts)
    }
}

impl FromStr for Part {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        let text = text.trim();
        let (form, argument) = text.split_once(':').map_or((text, None), |(a, b)| (a.trim(), Some(b.trim())));
        match (form.to_ascii_lowercase().as_str(), argument) {
            ("key", None) => Ok(Self::Key),
            ("value", None) => Ok(Self::Value),
            ("header", None | Some("")) => Err(IdentityError::NoHeaderName),
            ("header", Some(name)) => Ok(Self::Header(name.to_owned())),
            ("json", Some(pointer)) => Ok(Self::Json(pointer.parse()?)),
            ("json-except", list) => Ok(Self::JsonExcept(pointers("json-except", list)?)),
            ("field", Some(pointer)) => Ok(Self::Field(pointer.parse()?)),
            ("field-except", list) => Ok(Self::FieldExcept(pointers("field-except", list)?)),
            _ => Err(IdentityError::Unknown(text.to_owned())),
        }
    }
}

fn pointers(form: &'static str, list: Option<&str>) -> Result<Vec<Pointer>, IdentityError> {
    let fields = list.unwrap_or_default().split(',').map(str::trim).filter(|field| !field.is_empty());
    let mut pointers = fields.map(str::parse).collect::<Result<Vec<Pointer>, _>>()?;
    pointers.sort();
    pointers.dedup();
    if pointers.is_empty() { Err(IdentityError::NoFields(form)) } else { Ok(pointers) }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|part| part.to_string().replace('\\', r"\\").replace('+', r"\+"));
        f.write_str(&parts.collect::<Vec<_>>().join("+"))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |pointers: &[Pointer]| Vec::from_iter(pointers.iter().map(Pointer::to_string)).join(",");
        match self {
            Self::Key => f.write_str("key"),
            Self::Value => f.write_str("value"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Json(pointer) => write!(f, "json:{pointer}"),
            Self::JsonExcept(pointers) => write!(f, "json-except:{}", list(pointers)),
            Self::Field(pointer) => write!(f, "field:{pointer}"),
            Self::FieldExcept(pointers) => write!(f, "field-except:{}", list(pointers)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canonical_text_reads_back_as_the_same_identity() {
        for (typed, canonical) in [
            (" Key ", "key"),
            ("key + header: Event-Id + key", "key+header:Event-Id"),
            ("header:ce:id", "header:ce:id"),
            ("json:/a~1b/~0/0", "json:/a~1b/~0/0"),
            ("json:", "json:"),
            ("key+Field: /a", "key+field:/a"),
            ("field-except:/b, /a", "field-except:/a,/b"),
            ("json-except:/b, /a,/b", "json-except:/a,/b"),
            (r"header:a\+b\c", r"header:a\+b\\c"),
        ] {
            let identity: Identity = typed.parse().unwrap();
            assert_eq!(identity.to_string(), canonical);
            assert_eq!(canonical.parse(), Ok(identity));
        }
        assert_eq!(Identity::from_parts(["header:a+b"]), r"header:a\+b".parse());
    }

    #[test]
    fn mistakes_are_named() {
        for (typed, error) in [
            ("keys", IdentityError::Unknown("keys".into())),
            ("key+", IdentityError::Unknown(String::new())),
            ("header:", IdentityError::NoHeaderName),
            ("json-except:", IdentityError::NoFields("json-except")),
            ("field-except", IdentityError::NoFields("field-except")),
            ("json:$.order.id", IdentityError::NoSlash { likely: "/order/id".into() }),
            ("json-except:/a,b", IdentityError::NoSlash { likely: "/b".into() }),
            ("json:/a~b", IdentityError::Tilde),
        ] {
            assert_eq!(typed.parse::<Identity>(), Err(error), "{typed}");
        }
    }
}
