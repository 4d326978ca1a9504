//! Equal bytes are different events when a header names different schemas for them.

use super::Match::{Any, Latest};
use super::Store::Directory;
use super::{Table, test_cases};
use crate::support::cluster::Cluster;
use crate::support::raw::Record;

const HEADER: &str = "__value_schema_id";
/// As Confluent's serializers write it: a version byte, then the schema's GUID.
const FROZEN: &[u8] = b"\x01AccountFrozen...";
const UNFROZEN: &[u8] = b"\x01AccountUnfrozen.";

// As with a schema prefix, the schema does not count for a field that the user chose.
test_cases!(a_schema_in_a_header:
    counts_for_value("value", &[FROZEN, UNFROZEN]),
    counts_for_json_except("json-except:/at", &[FROZEN, UNFROZEN]),
    counts_for_all_of_the_json("json:", &[FROZEN, UNFROZEN]),
    does_not_count_for_a_field("json:/account", &[FROZEN]),
);
fn a_schema_in_a_header(identity: &str, kept: &[&[u8]]) {
    for matching in [Any, Latest] {
        let table = Table::new(identity, matching, Directory);
        let event = |schema| Record::new("7", r#"{"account":7}"#).header(HEADER, schema);
        table.send_singly([FROZEN, FROZEN, UNFROZEN, UNFROZEN].map(event));
        let log = Cluster::shared().log(&table.topic);
        let schemas: Vec<_> = log.iter().map(|record| record.headers[0].1.as_deref().unwrap()).collect();
        assert_eq!(schemas, kept, "{matching:?}");
    }
}
