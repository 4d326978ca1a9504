//! JSON pointers (RFC 6901).

use std::fmt;
use std::str::FromStr;

use super::IdentityError;

/// The steps from a document's root to a field. None at all is the whole document.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pointer(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Step {
    pub name: String,
    /// What the step means in an array: digits with no leading zero.
    pub index: Option<usize>,
}

impl FromStr for Pointer {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        if !text.is_empty() && !text.starts_with('/') {
            let field = text.trim_start_matches(['$', '.']).replace('.', "/");
            return Err(IdentityError::NoSlash { likely: format!("/{field}") });
        }
        if text.split('~').skip(1).any(|after| !after.starts_with(['0', '1'])) {
            return Err(IdentityError::Tilde);
        }
        let steps = text.split('/').skip(1).map(|token| {
            let name = token.replace("~1", "/").replace("~0", "~");
            let index = name.parse().ok().filter(|index: &usize| index.to_string() == name);
            Step { name, index }
        });
        Ok(Self(steps.collect()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|step| write!(f, "/{}", step.name.replace('~', "~0").replace('/', "~1")))
    }
}
