//! Which records are the same, which differ, and which have no identity.

use serde_json::{Value, json};
use strum::VariantArray;

use super::value::NoRegistry;
use super::*;
use crate::wire::record::{Records, encode};

pub(super) type Field<'a> = Option<&'a [u8]>;

fn identify(identity: &str, key: Field, value: Field, headers: &[(&[u8], Field)]) -> Option<Fingerprint> {
    under(Match::Any, identity, key, value, headers).identity
}

fn under(
    matching: Match,
    identity: &str,
    key: Field,
    value: Field,
    headers: &[(&[u8], Field)],
) -> Identified {
    let rule = Rule { identity: identity.parse().unwrap(), matching, ..Rule::default() };
    identify_with(&mut Identifier::new(&rule, &NoRegistry, 0, 7), key, value, headers)
}

pub(super) fn identify_with(
    identifier: &mut Identifier,
    key: Field,
    value: Field,
    headers: &[(&[u8], Field)],
) -> Identified {
    let mut bytes = Vec::new();
    encode(0, key, value, headers, &mut bytes);
    identifier.identify(&Records::new(&bytes).next().unwrap().unwrap())
}

fn of_value(identity: &str, value: impl AsRef<[u8]>) -> Option<Fingerprint> {
    identify(identity, None, Some(value.as_ref()), &[])
}

/// Values within a group are the same, and differ from those of every other group.
#[track_caller]
fn assert_groups(identity: &str, groups: &[&[&str]]) {
    let all =
        || groups.iter().enumerate().flat_map(|(index, group)| group.iter().map(move |value| (index, value)));
    for (group, value) in all() {
        assert!(of_value(identity, value).is_some(), "{value} has no identity");
        for (other_group, other) in all() {
            assert_eq!(
                of_value(identity, value) == of_value(identity, other),
                group == other_group,
                "{value} and {other}"
            );
        }
    }
}

#[test]
fn numbers_are_equal_only_digit_for_digit() {
    let numbers = "9007199254740992 9007199254740993 9007199254740993.0 340282366920938463463374607431768211456 \
        340282366920938463463374607431768211457 0.1 0.10000000000000001 1e400 1e401 1e-400 0 -0 0.0 1 1.0 1e0 \"1\" \
        true \"true\" false \"null\" [1] [[1]] [null]";
    for identity in ["json:/id", "json-except:/other"] {
        let found =
            numbers.split(' ').map(|number| of_value(identity, format!(r#"{{"id":{number}}}"#)).unwrap());
        assert_eq!(found.collect::<std::collections::HashSet<_>>().len(), numbers.split(' ').count());
    }
}

#[test]
fn spacing_escapes_and_member_order_do_not_count() {
    assert_groups(
        "json:/id",
        &[
            &[
                r#"{"id":"é/😀"}"#,
                r#" { "x" : [ ], "\u0069d" : "\u00E9\/\ud83d\ude00" } "#,
                "\u{feff}{\"id\":\"é/😀\"}\r\n",
            ],
            &[r#"{"id":"e\u0301/😀"}"#],
            &[r#"{"id":{"a":1,"b":{"c":2,"d":3}}}"#, r#"{"id":{"b":{"d":3, "c":2},"a":1}}"#],
            &[r#"{"id":["a","b"]}"#],
            &[r#"{"id":["b","a"]}"#],
            &[r#"{"id":["a\",\"b"]}"#],
            &[r#"{"id":[1,23]}"#],
            &[r#"{"id":[12,3]}"#],
        ],
    );
}

#[test]
fn repeated_member_names_never_collapse() {
    let values = [r#"{"a":1}"#, r#"{"a":2}"#, r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#, r#"{"a":1,"a":1}"#];
    assert_groups("json-except:/x", &values.each_ref().map(std::slice::from_ref));
    assert_eq!(of_value("json:/a", r#"{"a":1,"\u0061":2}"#), None);
    assert_eq!(of_value("json:/a/b", r#"{"a":{"b":1},"a":{}}"#), None);
}

#[test]
fn pointers_follow_rfc_6901() {
    let document = r#"{"a/b":{"~":["x","y"]},"":{"":"y"},"01":"y","~1":"y"}"#;
    for pointer in ["/a~1b/~0/1", "//", "/01", "/~01"] {
        assert_eq!(
            of_value(&format!("json:{pointer}"), document),
            of_value("json:/0", r#"["y"]"#),
            "{pointer}"
        );
    }
    for pointer in ["/a~1b/~0/01", "/a~1b/~0/-", "/a~1b/~0/2", "/01/0", "/a/b"] {
        assert_eq!(of_value(&format!("json:{pointer}"), document), None, "{pointer}");
    }
}

#[test]
fn json_except_leaves_out_just_the_named_fields() {
    assert_groups(
        "json-except:/uuid,/meta/at,/list/0",
        &[
            &[
                r#"{"uuid":"a","n":1,"meta":{"at":1}}"#,
                r#"{"meta":{"at":[2]},"n":1,"uuid":"b"}"#,
                r#"{"n":1,"meta":{}}"#,
            ],
            &[r#"{"n":1,"meta":{"at":1,"uuid":"a"}}"#],
            &[r#"{"n":1,"meta":{"at":1,"uuid":"b"}}"#],
            &[r#"{"n":1,"meta":{},"at":1}"#],
            &[r#"{"n":1,"meta":"at"}"#],
            &[r#"{"list":[1,2]}"#, r#"{"list":[{},2]}"#],
            &[r#"{"list":[2]}"#],
            &[r#"{"list":[]}"#],
        ],
    );
    assert_eq!(of_value("json-except:/uuid", r#"{"uuid":"nothing else is left"}"#), None);
}

#[test]
fn a_schema_id_counts_for_whole_values_but_not_for_one_field() {
    let [plain, first, second] =
        ["", "\0\0\0\0\x01", "\0\0\0\0\x02"].map(|prefix| format!(r#"{prefix}{{"id":1}}"#));
    assert_groups("json:/id", &[&[&plain, &first, &second]]);
    assert_groups("json-except:/x", &[&[&plain], &[&first, "\0\0\0\0\x01{\"x\":0,\"id\":1}"], &[&second]]);
}

#[test]
fn an_object_with_too_many_members_has_no_identity() {
    let object = |members: usize| format!("{{{}}}", vec![r#""a":0"#; members].join(","));
    assert!(of_value("json-except:/x", object(100_000)).is_some());
    assert_eq!(of_value("json-except:/x", object(100_001)), None);
}

#[test]
fn what_is_not_json_or_is_empty_has_no_identity() {
    let nested =
        |depth: usize| format!(r#"{{"id":1,"x":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    let (too_deep, bottomless) = (nested(129), "[".repeat(1 << 20));
    let not_json: [&[u8]; 15] = [
        b"",
        b"\0\0\0",
        b" 1",
        br#"{"id":1} x"#,
        br#"{"id":1}{"id":2}"#,
        br#"{"id":1,,}"#,
        br#"{"id":1,"x":"#,
        br#"{"id":01}"#,
        br#"{"id":NaN}"#,
        br#"{"id":-Infinity}"#,
        br#"{"id":"\ud800"}"#,
        br#"{"id":"\udc00a"}"#,
        b"{\"id\":\"\xff\"}",
        too_deep.as_bytes(),
        bottomless.as_bytes(),
    ];
    for identity in ["json:/id", "json-except:/x", "json:"] {
        assert!(of_value(identity, nested(128)).is_some());
        for value in not_json {
            assert_eq!(
                of_value(identity, value),
                None,
                "{identity} of {:.40}",
                value.escape_ascii().to_string()
            );
        }
    }
    for field in ["null", r#""""#, "[ ]", "{ }"] {
        assert_eq!(of_value("json:/id", format!(r#"{{"id":{field}}}"#)), None, "{field}");
    }
}

#[test]
fn a_flaw_outside_what_is_compared_costs_nothing_unless_it_puts_the_field_in_doubt() {
    let with = |flaw: &[u8]| [&br#"{"x":"#[..], flaw, br#","id":"e1"}"#].concat();
    let harmless: [&[u8]; 10] = [
        br#""cut \ud83d""#,
        br#""\udc00 \u12 \x41 C:\dir\\""#,
        b"\"caf\xe9\"",
        b"\"two\nlines\t\0\"",
        b"NaN",
        b"-Infinity",
        b"007",
        b"[1.,+2,.5,]",
        br#"{"\ud83d":undefined,}"#,
        br#""\",\"id\":\"e2""#,
    ];
    let doubtful: [&[u8]; 7] =
        [br#""say "hi"""#, br#""C:\""#, br#"1,"id":"e2""#, b"[1}", b"{'a':1}", b"1 /* , */", b""];
    for identity in ["json:/id", "json-except:/x", "field:/id", "field-except:/x"] {
        let clean = of_value(identity, with(b"0")).unwrap();
        for flaw in harmless {
            assert_eq!(of_value(identity, with(flaw)), Some(clean), "{identity}: {}", flaw.escape_ascii());
        }
        assert_eq!(of_value(identity, "{\"id\":\"e1\",}\n\0"), Some(clean));
        for flaw in doubtful {
            assert_ne!(of_value(identity, with(flaw)), Some(clean), "{identity}: {}", flaw.escape_ascii());
        }
    }
    assert_eq!(of_value("json:/id", br#"{"\ud83d":1,"id":"e1"}"#), of_value("json:/id", with(b"0")));
}

fn random_json(rng: &mut fastrand::Rng, depth: u8) -> Value {
    let text =
        |rng: &mut fastrand::Rng| rng.choice(["a", "b", "a\":\"b", "\\", "1", ","]).unwrap().to_owned();
    match rng.u8(..if depth == 0 { 3 } else { 5 }) {
        0 => json!(rng.u8(..2)),
        1 => json!(text(rng)),
        2 => Value::Null,
        3 => (0..rng.u8(..3)).map(|_| random_json(rng, depth - 1)).collect(),
        _ => (0..rng.u8(..3)).map(|_| (text(rng), random_json(rng, depth - 1))).collect(),
    }
}

#[test]
fn the_canonical_form_reads_back_as_the_same_value() {
    let rule = Rule { identity: "json-except:/x".parse().unwrap(), ..Rule::default() };
    let (mut identifier, mut rng) = (Identifier::new(&rule, &NoRegistry, 0, 7), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let [z, x, a] = [(); 3].map(|()| random_json(&mut rng, 3));
        let text = format!(r#"{{"z":{z:#},"x":{x},"a":{a}}}"#);
        // A value that breaks off must leave nothing behind for the next.
        let broken = &text.as_bytes()[..rng.usize(..text.len())];
        assert_eq!(identify_with(&mut identifier, None, Some(broken), &[]).identity, None);
        let mut bytes = Vec::new();
        encode(0, None, Some(text.as_bytes()), &[], &mut bytes);
        let canonical = identifier.identity_bytes(&Records::new(&bytes).next().unwrap().unwrap()).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&canonical).unwrap(), json!({"a": a, "z": z}), "{text}");
    }
}

#[test]
fn bytes_cannot_move_between_parts_and_every_part_is_needed() {
    let both = |key: &[u8], value: &[u8]| identify("key+value", Some(key), Some(value), &[]);
    assert_eq!(both(b"ab", b"c"), both(b"ab", b"c"));
    assert_ne!(both(b"ab", b"c"), both(b"a", b"bc"));
    assert_ne!(both(b"a", b"b"), both(b"b", b"a"));
    assert_ne!(both(b"a\x01\0\0\0\0\0\0\0b", b"c"), both(b"a", b"b\x01\0\0\0\0\0\0\0c"));
    assert_eq!([both(b"", b"c"), both(b"a", b"")], [None; 2]);
    assert_groups("json:/a+json:/b", &[&[r#"{"a":1,"b":23}"#, r#"{"b":23,"a":1}"#], &[r#"{"a":12,"b":3}"#]]);
}

#[test]
fn the_last_header_of_exactly_that_name_counts() {
    let with = |headers: &[(&[u8], Field)]| identify("header:id", None, Some(b"v"), headers);
    assert_ne!(with(&[(b"id", Some(b"2"))]), with(&[(b"id", Some(b"1"))]));
    assert_eq!(
        with(&[(b"id", Some(b"1")), (b"id", Some(b"2")), (b"ID", Some(b"3"))]),
        with(&[(b"id", Some(b"2"))])
    );
    for last in [None, Some(&b""[..])] {
        assert_eq!(with(&[(b"id", Some(b"1")), (b"id", last)]), None);
    }
}

#[test]
fn a_tombstone_has_an_identity_only_by_a_header_and_always_has_its_key() {
    for &matching in Match::VARIANTS {
        let record = |identity, value| under(matching, identity, Some(b"k"), value, &[(b"id", Some(b"1"))]);
        assert!(record("key", Some(b"")).is_only_its_key(), "an empty value is no tombstone");
        for identity in ["header:id", "key+header:id"] {
            assert!(record(identity, None).identity.is_some());
            assert_eq!(
                record(identity, None),
                Identified { tombstone: true, ..record(identity, Some(b"v")) }
            );
        }
        for identity in ["key", "value", "key+value", "json:/id", "header:id+value", "header:other"] {
            let key = record(identity, Some(b"v")).key;
            assert_eq!(
                record(identity, None),
                Identified { identity: None, key, tombstone: true, fault: None },
                "{identity}"
            );
            assert!(record(identity, None).always_raises_floor(matching), "{identity}");
        }
    }
    assert_eq!(identify("key", Some(b""), Some(b"v"), &[]), None);
}

#[test]
fn under_latest_an_identity_belongs_to_its_key() {
    let of = |key| under(Match::Latest, "value", key, Some(b"v"), &[]).identity;
    assert_ne!(of(Some(b"a")).unwrap(), of(Some(b"b")).unwrap());
    assert_eq!(of(None), None);
}

#[test]
fn a_value_or_header_that_equals_the_key_is_not_the_key() {
    for identity in ["value", "header:id"] {
        let record = |matching| under(matching, identity, Some(b"1"), Some(b"1"), &[(b"id", Some(b"1"))]);
        assert!(!record(Match::Any).is_only_its_key(), "{identity}");
        assert!(record(Match::Latest).always_raises_floor(Match::Latest), "{identity}");
    }
}

#[test]
fn a_schema_named_in_a_header_counts_wherever_a_prefix_does() {
    let (of_key, of_value) = (
        ["__key_schema_id", "apicurio.key.globalId"],
        [
            "__value_schema_id",
            "apicurio.value.globalId",
            "apicurio.value.contentId",
            "apicurio.value.artifactId",
            "apicurio.value.msgType",
        ],
    );
    for (identity, key_counts, value_counts) in [
        ("key", true, false),
        ("value", false, true),
        ("json-except:/x", false, true),
        ("json:", false, true),
        ("json:/id", false, false),
        ("header:id", false, false),
        ("key+json:/id", true, false),
        ("key+value", true, true),
    ] {
        let names = of_key.map(|name| (name, key_counts)).into_iter();
        for (name, counts) in names.chain(of_value.map(|name| (name, value_counts))) {
            for &matching in Match::VARIANTS {
                let [absent, frozen, again, unfrozen] =
                    [&b""[..], b"\x01a", b"\x01a", b"\x01b"].map(|schema| {
                        let headers: [(&[u8], Field); 2] =
                            [(b"id", Some(b"1")), (name.as_bytes(), Some(schema))];
                        let headers = &headers[..if schema.is_empty() { 1 } else { 2 }];
                        under(matching, identity, Some(b"k"), Some(br#"{"id":1}"#), headers)
                    });
                assert!(frozen.identity.is_some() && frozen == again, "{identity}, {name}");
                assert_eq!(frozen.identity != unfrozen.identity, counts, "{identity}, {name}");
                assert_eq!(frozen.identity != absent.identity, counts, "{identity}, {name}");
                assert_eq!(frozen.key, absent.key, "compaction compares a key's bytes alone");
            }
        }
    }
}

#[test]
fn of_schema_headers_the_last_of_each_name_counts_in_any_order() {
    let with = |headers: &[(&str, &str)]| {
        let headers = headers.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        identify("value", None, Some(b"v"), &headers.collect::<Vec<_>>())
    };
    let (artifact, version) = ("apicurio.value.artifactId", "apicurio.value.version");
    let first = with(&[(artifact, "a"), (version, "1")]);
    assert_eq!(first, with(&[(version, "2"), (version, "1"), ("__op", "c"), (artifact, "a")]));
    assert_ne!(first, with(&[(artifact, "1"), (version, "a")]));
    assert_ne!(first, with(&[(artifact, "a"), (version, "2")]));
    assert_eq!(with(&[(artifact, ""), ("__op", "c")]), with(&[]));
}

#[test]
fn only_partition_scope_tells_partitions_apart() {
    for (scope, is_same) in [(Scope::Topic, true), (Scope::Partition, false)] {
        let rule = Rule { scope, ..Rule::default() };
        let on = |partition| {
            identify_with(&mut Identifier::new(&rule, &NoRegistry, partition, 7), Some(b"k"), Some(b"v"), &[])
        };
        assert_eq!(on(0) == on(1), is_same);
    }
}
