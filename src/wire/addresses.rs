//! Brokers' addresses in responses: finding them, and putting the proxy's in their place.

use bytes::{BufMut, Bytes};

use super::WireError;
use super::error_code::COORDINATOR_NOT_AVAILABLE;
use super::read::Reader;
use super::request::{self, Api};
use super::versions::newest_readable;
use super::walk::Field::{self, Array, Compact, Fixed, Tags};
use super::walk::Walk;
use super::write::{FrameWriter, put_uvarint};

/// The tag of NodeEndpoints in Produce and Fetch (KIP-951).
pub(super) const ENDPOINTS_TAG: u32 = 0;

/// A response that may name brokers, cut around them.
#[derive(Debug)]
pub struct Addressed<'a> {
    pub cluster_id: Option<&'a str>,
    flexible: bool,
    form: Form,
    /// From after the frame's length to the list.
    head: &'a [u8],
    entries: Vec<Entry<'a>>,
    tail: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Brokers,
    /// Brokers inside a tagged field, which starts with its size.
    TaggedBrokers,
    /// FindCoordinator up to v3: one, with its error code before it.
    Coordinator,
    /// FindCoordinator from v4: each with its error code after it.
    Coordinators,
}

#[derive(Debug)]
struct Entry<'a> {
    before: &'a [u8],
    node: i32,
    host: &'a [u8],
    port: i32,
    after: &'a [u8],
}

/// How a response holds addresses.
pub(super) enum Place {
    Nowhere,
    Early,
    /// In a tag of the response, whose tags come after these fields.
    TagAfter(&'static [Field]),
    /// In an array after these fields, followed only by the response's tags.
    ArrayAfter(&'static [Field]),
}

impl Place {
    /// Fails for a version that may have addresses in places unknown.
    pub(super) fn of(api: Api) -> Result<Self, WireError> {
        const HEADER: Field = Fixed(8);
        const ID: Field = Fixed(16);
        const LEADER: Field = Fixed(8);
        const PRODUCED: Field = Array(&[Fixed(30), Array(&[Fixed(4), Compact, Tags]), Compact, Tags]);
        const FETCHED: Field = Array(&[Fixed(30), Array(&[Fixed(16), Tags]), Fixed(4), Compact, Tags]);
        const ACQUIRED: Field = Array(&[Fixed(18), Tags]);
        const SHARED: Field = Array(&[
            ID,
            Array(&[Fixed(6), Compact, Fixed(2), Compact, LEADER, Tags, Compact, ACQUIRED, Tags]),
            Tags,
        ]);
        const ACKNOWLEDGED: Field = Array(&[ID, Array(&[Fixed(6), Compact, LEADER, Tags, Tags]), Tags]);

        let place = match (api.key, api.version) {
            (request::METADATA | request::FIND_COORDINATOR | request::DESCRIBE_CLUSTER, _) => Self::Early,
            (request::PRODUCE, 10..=12) => {
                Self::TagAfter(&[HEADER, Tags, Array(&[Compact, PRODUCED, Tags]), Fixed(4)])
            }
            (request::PRODUCE, 13..) => {
                Self::TagAfter(&[HEADER, Tags, Array(&[ID, PRODUCED, Tags]), Fixed(4)])
            }
            (request::FETCH, 16..) => Self::TagAfter(&[HEADER, Tags, Fixed(10), Array(&[ID, FETCHED, Tags])]),
            (request::SHARE_FETCH, ..=0) => Self::ArrayAfter(&[HEADER, Tags, Fixed(6), Compact, SHARED]),
            (request::SHARE_FETCH, _) => {
                Self::ArrayAfter(&[HEADER, Tags, Fixed(6), Compact, Fixed(4), SHARED])
            }
            (request::SHARE_ACKNOWLEDGE, ..=1) => {
                Self::ArrayAfter(&[HEADER, Tags, Fixed(6), Compact, ACKNOWLEDGED])
            }
            (request::SHARE_ACKNOWLEDGE, _) => {
                Self::ArrayAfter(&[HEADER, Tags, Fixed(6), Compact, Fixed(4), ACKNOWLEDGED])
            }
            _ => return Ok(Self::Nowhere),
        };
        if newest_readable(api.key).is_none_or(|newest| api.version > newest) {
            return Err(WireError::Invalid("its version is newer than the proxy can read"));
        }
        Ok(place)
    }
}

impl<'a> Addressed<'a> {
    /// None if the frame has no address and may be relayed as it is.
    pub fn find(api: Api, frame: &'a [u8]) -> Result<Option<Self>, WireError> {
        let after = |fields| Walk::new(fields).advance(frame)?.ok_or(WireError::Truncated);
        match Place::of(api)? {
            Place::Nowhere => Ok(None),
            Place::Early => Self::early(api, frame).map(Some),
            Place::TagAfter(fields) => Self::in_tag(frame, after(fields)?),
            Place::ArrayAfter(fields) => Self::in_array(frame, after(fields)?),
        }
    }

    /// Each broker's id, host and port. Kafka's "no node" is left out.
    pub fn brokers(&self) -> impl Iterator<Item = (i32, &'a str, u16)> {
        self.entries.iter().filter_map(|entry| {
            let host = str::from_utf8(entry.host).ok().filter(|host| entry.node >= 0 && !host.is_empty())?;
            Some((entry.node, host, u16::try_from(entry.port).ok()?))
        })
    }

    /// A broker that `advertised` has no address for is left out, as if it were down.
    pub fn rewrite<H: AsRef<str>>(&self, advertised: impl Fn(i32) -> Option<(H, u16)>) -> Bytes {
        let mut list = FrameWriter::new(self.flexible, 64 * self.entries.len());
        list.out.clear();
        let is_coordinator = matches!(self.form, Form::Coordinator | Form::Coordinators);
        let kept: Vec<_> = (self.entries.iter())
            .map(|entry| (entry, (entry.node >= 0).then(|| advertised(entry.node)).flatten()))
            .filter(|(_, address)| address.is_some() || is_coordinator)
            .collect();
        if self.form != Form::Coordinator {
            list.count(kept.len());
        }
        for (entry, address) in kept {
            entry.write(&mut list, self.form, address);
        }

        let mut frame =
            FrameWriter::new(self.flexible, self.head.len() + list.out.len() + self.tail.len() + 5);
        frame.out.put_slice(self.head);
        if self.form == Form::TaggedBrokers {
            put_uvarint(&mut frame.out, list.out.len() as u32);
        }
        frame.out.put_slice(&list.out);
        frame.out.put_slice(self.tail);
        frame.finish()
    }

    fn early(api: Api, frame: &'a [u8]) -> Result<Self, WireError> {
        let Api { key, version } = api;
        let (first_flexible, first_throttled) = match key {
            request::METADATA => (9, 3),
            request::FIND_COORDINATOR => (3, 1),
            _ => (0, 0),
        };
        let mut reader = Reader::new(frame, version >= first_flexible);
        reader.take(8)?;
        reader.tags()?;
        reader.take(if version >= first_throttled { 4 } else { 0 })?;

        let mut cluster_id = None;
        let (form, before, after): (_, &[Field], &[Field]) = match (key, version) {
            (request::METADATA, ..=0) => (Form::Brokers, &[], &[]),
            (request::METADATA, _) => (Form::Brokers, &[], RACK),
            (request::FIND_COORDINATOR, ..=0) => (Form::Coordinator, &[Fixed(2)], &[]),
            (request::FIND_COORDINATOR, 1..=3) => (Form::Coordinator, &[Fixed(2), Compact], &[]),
            (request::FIND_COORDINATOR, _) => (Form::Coordinators, &[Compact], &[Fixed(2), Compact, Tags]),
            _ => {
                take(
                    &mut reader,
                    if version >= 1 { &[Fixed(2), Compact, Fixed(1)] } else { &[Fixed(2), Compact] },
                )?;
                cluster_id = reader.string()?;
                reader.take(4)?;
                (Form::Brokers, &[], if version >= 2 { &[Compact, Fixed(1), Tags] } else { RACK })
            }
        };
        let head = head(frame, reader.rest());
        let count = if form == Form::Coordinator { 1 } else { reader.count()? };
        let entries = Entry::read(&mut reader, count, before, after)?;
        let tail = reader.rest();
        if key == request::METADATA && version >= 2 {
            cluster_id = reader.string()?;
        }
        let cluster_id = cluster_id.and_then(|id| str::from_utf8(id).ok()).filter(|id| !id.is_empty());
        Ok(Self { cluster_id, flexible: reader.flexible, form, head, entries, tail })
    }

    fn in_tag(frame: &'a [u8], tags: &'a [u8]) -> Result<Option<Self>, WireError> {
        let mut reader = Reader::new(tags, true);
        let mut found = None;
        for _ in 0..reader.uvarint()? {
            let tag = reader.uvarint()?;
            let head = head(frame, reader.rest());
            let size = reader.uvarint()?;
            let mut value = Reader::new(reader.take(size as usize)?, true);
            if tag == ENDPOINTS_TAG {
                let addressed = Self::endpoints(Form::TaggedBrokers, head, &mut value)?;
                if found.replace(Self { tail: reader.rest(), ..addressed }).is_some() {
                    return Err(WireError::Invalid("it repeats a tag"));
                }
            }
        }
        expect_end(&reader).map(|()| found)
    }

    fn in_array(frame: &'a [u8], array: &'a [u8]) -> Result<Option<Self>, WireError> {
        let mut reader = Reader::new(array, true);
        let addressed = Self::endpoints(Form::Brokers, head(frame, array), &mut reader)?;
        reader.tags()?;
        expect_end(&reader).map(|()| (!addressed.entries.is_empty()).then_some(addressed))
    }

    fn endpoints(form: Form, head: &'a [u8], reader: &mut Reader<'a>) -> Result<Self, WireError> {
        let entries = Entry::read_endpoints(reader)?;
        Ok(Self { cluster_id: None, flexible: true, form, head, entries, tail: reader.rest() })
    }
}

/// What follows the port in most lists.
const RACK: &[Field] = &[Compact, Tags];

impl<'a> Entry<'a> {
    fn read_endpoints(reader: &mut Reader<'a>) -> Result<Vec<Self>, WireError> {
        let count = reader.count()?;
        Self::read(reader, count, &[], RACK)
    }

    fn read(
        reader: &mut Reader<'a>,
        count: usize,
        before: &[Field],
        after: &[Field],
    ) -> Result<Vec<Self>, WireError> {
        let mut entry = || {
            Ok(Self {
                before: take(reader, before)?,
                node: reader.i32()?,
                host: reader.string()?.unwrap_or_default(),
                port: reader.i32()?,
                after: take(reader, after)?,
            })
        };
        (0..count).map(|_| entry()).collect()
    }

    fn write(&self, list: &mut FrameWriter, form: Form, address: Option<(impl AsRef<str>, u16)>) {
        let put = |list: &mut FrameWriter, fields: &[u8], starts_with_error: bool| match fields {
            [0, 0, rest @ ..] if starts_with_error && address.is_none() => {
                list.out.put_i16(COORDINATOR_NOT_AVAILABLE);
                list.out.put_slice(rest);
            }
            _ => list.out.put_slice(fields),
        };
        let (node, host, port) = address
            .as_ref()
            .map_or((-1, "", -1), |(host, port)| (self.node, host.as_ref(), i32::from(*port)));
        put(list, self.before, form == Form::Coordinator);
        list.out.put_i32(node);
        list.string(Some(host.as_bytes()));
        list.out.put_i32(port);
        put(list, self.after, form == Form::Coordinators);
    }
}

pub(super) fn skip_endpoints(reader: &mut Reader) -> Result<usize, WireError> {
    Entry::read_endpoints(reader).map(|entries| entries.len())
}

/// Bytes beyond the last known field could be anything, an address included.
pub(super) fn expect_end(reader: &Reader) -> Result<(), WireError> {
    if reader.rest().is_empty() { Ok(()) } else { Err(WireError::Invalid("it goes on after its last field")) }
}

fn head<'a>(frame: &'a [u8], rest: &[u8]) -> &'a [u8] {
    frame.get(4..frame.len() - rest.len()).unwrap_or_default()
}

/// Flat fields, in either encoding, as their bytes.
fn take<'a>(reader: &mut Reader<'a>, fields: &[Field]) -> Result<&'a [u8], WireError> {
    let start = reader.rest();
    for field in fields {
        match field {
            Fixed(len) => reader.take(*len).map(drop)?,
            Tags => reader.tags().map(drop)?,
            _ => reader.string().map(drop)?,
        }
    }
    Ok(reader.since(start))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FindCoordinatorResponse;
    use kafka_protocol::messages::find_coordinator_response::Coordinator;

    use super::*;
    use crate::wire::samples::{self, HIDDEN, OWN, PROXIED, leaks};

    fn proxied(node: i32) -> Option<(&'static str, u16)> {
        PROXIED.iter().find(|broker| broker.0 == node).map(|&(_, host, port)| (host, port))
    }

    #[test]
    fn every_version_changes_in_its_addresses_alone() {
        for api in samples::addressed_apis() {
            let frame = samples::response(api, OWN, 100);
            let addressed = Addressed::find(api, &frame).unwrap().unwrap();
            assert!(addressed.brokers().eq(OWN.iter().copied().take(addressed.entries.len())), "{api:?}");
            assert_eq!(addressed.rewrite(proxied), samples::response(api, PROXIED, 100), "{api:?}");
            let has_id =
                api.key == request::DESCRIBE_CLUSTER || (api.key == request::METADATA && api.version >= 2);
            assert_eq!(addressed.cluster_id, has_id.then_some("the-cluster"), "{api:?}");
        }
    }

    #[test]
    fn a_response_without_endpoints_is_left_alone() {
        for api in samples::addressed_apis().filter(|&api| !matches!(Place::of(api), Ok(Place::Early))) {
            assert!(Addressed::find(api, &samples::response(api, &[], 100)).unwrap().is_none(), "{api:?}");
        }
    }

    #[test]
    fn a_broker_with_no_port_is_left_out() {
        for api in samples::addressed_apis().filter(|api| api.key != request::FIND_COORDINATOR) {
            let frame = samples::response(api, OWN, 100);
            let rewritten = Addressed::find(api, &frame)
                .unwrap()
                .unwrap()
                .rewrite(|node| proxied(node).filter(|_| node != 1));
            assert_eq!(rewritten, samples::response(api, &PROXIED[1..], 100), "{api:?}");
        }
    }

    #[test]
    fn a_coordinator_with_no_port_is_not_available() {
        for version in 0..=6 {
            let api = Api { key: request::FIND_COORDINATOR, version };
            let frame = samples::response(api, &OWN[..1], 0);
            let rewritten = Addressed::find(api, &frame).unwrap().unwrap().rewrite(|_| None::<(&str, u16)>);
            let response = FindCoordinatorResponse::default();
            let expected = if version < 4 {
                response.with_error_code(15).with_node_id((-1).into()).with_port(-1)
            } else {
                let none = Coordinator::default().with_key("group".into()).with_node_id((-1).into());
                response.with_coordinators(vec![none.with_port(-1).with_error_code(15)])
            };
            assert_eq!(rewritten, samples::frame(&expected, version));
        }
    }

    #[test]
    fn what_cannot_be_read_is_not_relayed() {
        for api in samples::addressed_apis() {
            let frame = samples::response(api, OWN, 10);
            let newer = Api { version: newest_readable(api.key).unwrap() + 1, ..api };
            assert!(Addressed::find(newer, &frame).is_err());
            for len in 0..frame.len() {
                if let Ok(found) = Addressed::find(api, &frame[..len]) {
                    assert!(!leaks(&found.unwrap().rewrite(proxied)), "{api:?} cut at {len}");
                }
            }
        }
        let produce = Api { key: request::PRODUCE, version: 13 };
        let longer = [&samples::response(produce, &[], 0), HIDDEN.as_bytes()].concat();
        assert!(Addressed::find(produce, &longer).is_err());
    }
}
