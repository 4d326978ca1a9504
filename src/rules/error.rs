//! What can be wrong with the text of an identity.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    #[error(
        "{0:?} is not an identity: use key, value, header:NAME, json:/pointer, json-except:/a,/b, \
         field:/pointer or field-except:/a,/b"
    )]
    Unknown(String),
    #[error("an identity needs at least one part")]
    Empty,
    #[error("`header:` needs a name, as in header:event-id")]
    NoHeaderName,
    #[error("`{0}:` needs the fields to leave out, as in {0}:/uuid,/sent_at")]
    NoFields(&'static str),
    #[error("a JSON pointer starts with a slash: did you mean {likely:?}?")]
    NoSlash { likely: String },
    #[error("in a JSON pointer, write ~0 for a tilde and ~1 for a slash")]
    Tilde,
}
