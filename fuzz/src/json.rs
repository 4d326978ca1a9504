//! JSON identities against serde_json. An input is a rule's identity, a line break, and a value.

use kdedup::rules::value::NoRegistry;
use kdedup::rules::{Identifier, Identity, Rule};
use kdedup::wire::record::{self, Records};
use serde_json::Value;

pub fn check(input: &[u8]) {
    let Some(at) = input.iter().position(|&byte| byte == b'\n') else { return };
    let (Ok(form), value) = (str::from_utf8(&input[..at]), &input[at + 1..]) else { return };
    let Ok(identity) = form.parse::<Identity>() else { return };
    assert_eq!(identity.to_string().parse().ok().as_ref(), Some(&identity));
    let rule = Rule { identity, ..Rule::default() };
    let mut identifier = Identifier::new(&rule, &NoRegistry, 0, 0);
    let mut identify = |value: &[u8]| {
        let mut bytes = Vec::new();
        record::encode(0, Some(b"key"), Some(value), &[], &mut bytes);
        let record = Records::new(&bytes).next().unwrap().unwrap();
        (identifier.identify(&record), identifier.identity_bytes(&record))
    };
    let (identified, canonical) = identify(value);
    assert_eq!(identify(value).0, identified, "a value leaves nothing behind for the next");
    let (Some(_), Some(canonical)) = (identified.identity, canonical) else { return };
    let Ok(document) = serde_json::from_slice::<Value>(value) else { return };
    assert!(form.contains("value") || identify(&[b" \n", value, b"\t"].concat()).0 == identified);

    // If the canonical form reads back as the field, then equal identities mean equal fields.
    let plain = |pointer: &&str| !pointer.contains(['\\', '+', ',']) && pointer.trim() == *pointer;
    let expected = if let Some(pointer) = form.strip_prefix("json:").filter(plain) {
        document.pointer(pointer).expect("an identity is found where there is no field").clone()
    } else if let Some(pointer) = form.strip_prefix("json-except:").filter(plain) {
        let Some(rest) = without(document, pointer) else { return };
        rest
    } else {
        return;
    };
    assert_eq!(serde_json::from_slice::<Value>(&canonical).unwrap(), expected);
}

/// `None` if the pointer may lead into an array, where the canonical form marks what is left out.
fn without(mut document: Value, pointer: &str) -> Option<Value> {
    let (parent, name) =
        pointer.rsplit_once('/').filter(|_| !pointer.contains(|c: char| c.is_ascii_digit() || c == '*'))?;
    if let Some(Value::Object(members)) = document.pointer_mut(parent) {
        members.remove(&name.replace("~1", "/").replace("~0", "~"));
    }
    Some(document)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let forms =
        ["json:/a", "json:/b/1", "json:/c~1d/e", "json-except:/a", "json-except:/b/0,/c~1d/e", "key+json:/b"];
    let values: [&[u8]; 3] = [
        br#"{"b": [1.50, {"z": null, "y": -2e3}], "a": "\u00e9\n\ud83d\ude00", "c/d": {"e": true}}"#,
        br#"{"a": {"x": 1, "x": 2, "\u0077": [[], {}]}, "b": [0, "1"]}"#,
        b"\0\0\0\0\x07\xef\xbb\xbf{\"a\":12345678901234567890123}",
    ];
    forms.iter().flat_map(|form| values.map(|value| [form.as_bytes(), b"\n", value].concat())).collect()
}
