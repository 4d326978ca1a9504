//! CPU time for the set-ups that users run: other identities, tables, many small producers, and TLS.

use crate::contest::Contest;
use crate::cpu::{BATCHES, LARGE, SMALL};
use crate::figures::Table;
use crate::load::{AVRO_SCHEMA, Id, Shape};
use crate::rig::{Rig, TLS, haproxy};
use crate::support::ports::Ports;

pub fn measure(rig: &Rig, table: &mut Table) {
    let schema = rig.cluster.dir.join("event.avsc");
    std::fs::write(&schema, AVRO_SCHEMA).unwrap();
    let by_field = ["--identity", "field:/id", "--schema", schema.to_str().unwrap()];
    let many = Shape { producers: 200, batch_bytes: 800, ..SMALL };
    // The release knows neither fields nor `latest`.
    let cases: [(&str, &[&str], Shape, bool); 5] = [
        (
            "`header:`, 100-byte records",
            &["--identity", "header:id"],
            Shape { id: Id::Header, ..SMALL },
            true,
        ),
        ("`json:`, 1 KiB records", &["--identity", "json:/id"], Shape { id: Id::Json, ..LARGE }, true),
        ("`field:` in Avro, 1 KiB records", &by_field, Shape { id: Id::Avro, ..LARGE }, false),
        ("`match = \"latest\"`, 100-byte records", &["--match", "latest"], SMALL, false),
        ("200 producers, five 100-byte records a batch", &[], many, true),
    ];
    for (label, args, shape, with_release) in cases {
        let contest = Contest::new(rig, &rig.direct(), with_release, |proxy| proxy.args(args));
        table.row(label, &contest.produce(rig, true, shape, BATCHES / 2).figures("batch"));
    }
    measure_tls(rig, table);
}

/// HAProxy decrypts and encrypts too. The load speaks no TLS, so one more HAProxy, which is not measured, does that for it.
fn measure_tls(rig: &Rig, table: &mut Table) {
    let (identity, broker) = (rig.authority.issue("proxy", &["127.0.0.1"]), rig.cluster.bootstrap_of(TLS));
    let settings = format!(
        "[listen]\ntls = {{ {} }}\n[upstream]\ntls = {{ ca = {:?} }}",
        identity.toml(),
        rig.authority.ca
    );
    let mut contest = Contest::new(rig, &broker, true, |proxy| proxy.config(&settings));
    let (ports, verified) = (Ports::reserve(), format!("ssl ca-file {}", rig.authority.ca.display()));
    let rival =
        haproxy((&ports.address(0), &format!("ssl crt {}", identity.both.display())), (&broker, &verified));
    (contest.ways[1].address, contest.ways[1].pid) = (ports.address(0), rival.pid());
    let mut encrypting = Vec::new();
    for (index, way) in (1..).zip(&mut contest.ways[1..]) {
        encrypting.push(haproxy((&ports.address(index), ""), (&way.address, &verified)));
        way.address = ports.address(index);
    }
    for (label, shape) in
        [("TLS on both sides, 1 KiB records", LARGE), ("TLS on both sides, 100-byte records", SMALL)]
    {
        table.row(label, &contest.produce(rig, true, shape, BATCHES / 2).figures("batch"));
    }
}
