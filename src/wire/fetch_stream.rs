//! Passes a large response on in pieces, with its records unread.
//!
//! Fetch and ShareFetch name brokers last, long after the frame's length has been sent. So their
//! endpoints give way to an unknown tag of the same size, and the client asks Metadata instead.

use bytes::BufMut;

use super::WireError;
use super::addresses::{ENDPOINTS_TAG, Place, expect_end, skip_endpoints};
use super::read::Reader;
use super::request::{self, Api};
use super::walk::Walk;
use super::write::put_uvarint;

/// Enough for the endpoints of several thousand brokers.
const ENDING_BYTES_MAX: usize = 1 << 20;

#[derive(Debug)]
pub struct ResponseStream {
    bytes_left: usize,
    /// None if the response has no addresses.
    walk: Option<Walk>,
    endpoints_are_tagged: bool,
    /// What follows the walk, held back until all of it is here.
    ending: Vec<u8>,
}

/// What to send for the bytes just received, in this order.
#[derive(Debug)]
pub struct Piece<'a> {
    pub unchanged: &'a [u8],
    /// Present once the response is complete.
    pub ending: Option<Vec<u8>>,
}

impl ResponseStream {
    /// None if the response must be read whole. `frame_len` includes the length prefix.
    pub fn new(api: Api, frame_len: usize) -> Option<Self> {
        let (walk, endpoints_are_tagged) = match (api.key, Place::of(api).ok()?) {
            (request::API_VERSIONS, _) => return None,
            (_, Place::Nowhere) => (None, false),
            (request::FETCH, Place::TagAfter(fields)) => (Some(Walk::new(fields)), true),
            (request::SHARE_FETCH, Place::ArrayAfter(fields)) => (Some(Walk::new(fields)), false),
            _ => return None,
        };
        Some(Self { bytes_left: frame_len, walk, endpoints_are_tagged, ending: Vec::new() })
    }

    /// Takes this response's bytes off the front of `received`, from the length prefix on.
    pub fn pass<'a>(&mut self, received: &mut &'a [u8]) -> Result<Piece<'a>, WireError> {
        let (own, later) = received.split_at(received.len().min(self.bytes_left));
        *received = later;
        self.bytes_left -= own.len();
        let is_last = self.bytes_left == 0;
        let Some(walk) = &mut self.walk else {
            return Ok(Piece { unchanged: own, ending: is_last.then(Vec::new) });
        };

        let held = walk.advance(own)?.unwrap_or_default();
        if !held.is_empty() && self.ending.len() + held.len() + self.bytes_left > ENDING_BYTES_MAX {
            return Err(WireError::Invalid("it goes on after its last field"));
        }
        self.ending.put_slice(held);
        let ending = is_last.then(|| self.ending_without_endpoints()).transpose()?;
        if ending.as_deref() == Some(held) {
            // The usual case, which then takes one write.
            return Ok(Piece { unchanged: own, ending: Some(Vec::new()) });
        }
        Ok(Piece { unchanged: own.split_at(own.len() - held.len()).0, ending })
    }

    fn ending_without_endpoints(&mut self) -> Result<Vec<u8>, WireError> {
        let original = std::mem::take(&mut self.ending);
        let mut reader = Reader::new(&original, true);
        let mut endpoint_count = if self.endpoints_are_tagged { 0 } else { skip_endpoints(&mut reader)? };
        let mut other_tags = Vec::new();
        for _ in 0..reader.uvarint()? {
            let start = reader.rest();
            let (tag, size) = (reader.uvarint()?, reader.uvarint()?);
            let value = reader.take(size as usize)?;
            if self.endpoints_are_tagged && tag == ENDPOINTS_TAG {
                endpoint_count += skip_endpoints(&mut Reader::new(value, true))?;
            } else {
                other_tags.push(reader.since(start));
            }
        }
        expect_end(&reader)?;
        if endpoint_count == 0 {
            return Ok(original);
        }

        let mut ending = Vec::with_capacity(original.len());
        if !self.endpoints_are_tagged {
            put_uvarint(&mut ending, 1);
        }
        put_uvarint(&mut ending, other_tags.len() as u32 + 1);
        ending.extend(other_tags.concat());
        pad(ending, original.len())
    }
}

/// Appends a tag of zeros that makes `ending` exactly `len` long. Tags must rise, so its number is high.
fn pad(ending: Vec<u8>, len: usize) -> Result<Vec<u8>, WireError> {
    // A size's own length jumps by a byte here and there; a tag number that is a byte longer fills the gap.
    let padded = |(tag, overhead): (u32, usize)| {
        let size = len.checked_sub(ending.len() + overhead)?;
        let mut padded = ending.clone();
        put_uvarint(&mut padded, tag);
        put_uvarint(&mut padded, size as u32);
        padded.put_bytes(0, size);
        (padded.len() == len).then_some(padded)
    };
    let mut choices = [0x7f, 0x3fff].into_iter().flat_map(|tag| (2..=5).map(move |overhead| (tag, overhead)));
    choices.find_map(padded).ok_or(WireError::Invalid("its endpoints are too short"))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use kafka_protocol::messages::{FetchResponse, ShareFetchResponse};

    use super::*;
    use crate::wire::samples::{self, HIDDEN, OWN, frame, leaks};

    const FETCH: Api = Api { key: request::FETCH, version: 18 };
    const SHARE_FETCH: Api = Api { key: request::SHARE_FETCH, version: 1 };

    /// What was sent on, and whether that was all.
    fn stream(api: Api, frame: &[u8], piece_len: usize) -> (Vec<u8>, bool) {
        let mut stream = ResponseStream::new(api, frame.len()).unwrap();
        let mut sent = Vec::new();
        for mut received in [frame, b"the next frame"].concat().chunks(piece_len) {
            let Ok(piece) = stream.pass(&mut received) else { break };
            sent.extend(piece.unchanged);
            if let Some(ending) = piece.ending {
                sent.extend(ending);
                assert!(b"the next frame".starts_with(received));
                return (sent, true);
            }
        }
        (sent, false)
    }

    #[test]
    fn a_response_without_endpoints_passes_byte_for_byte_however_it_is_cut() {
        for api in [FETCH, SHARE_FETCH, Api { version: 2, ..SHARE_FETCH }, Api { version: 15, ..FETCH }] {
            let frame = samples::response(api, &[], 300);
            for piece_len in 1..frame.len() + 20 {
                assert_eq!(stream(api, &frame, piece_len), (frame.to_vec(), true), "{api:?} by {piece_len}");
            }
        }
    }

    #[test]
    fn endpoints_of_any_size_give_way_to_an_unknown_tag() {
        for host_len in (0..150).chain(16_350..16_400) {
            let host = format!("{HIDDEN}{}", "x".repeat(host_len));
            for api in [FETCH, SHARE_FETCH] {
                let original = samples::response(api, &[(1, &host, 9092)], 300);
                let (sent, complete) = stream(api, &original, 1 + host_len % 97);
                assert!(complete && sent.len() == original.len() && !leaks(&sent));

                let known = |tag: &i32, _: &mut Bytes| *tag < 0x7f;
                let without_padding = if api == FETCH {
                    let mut response: FetchResponse = samples::decode(sent, api.version);
                    response.unknown_tagged_fields.retain(known);
                    frame(&response, api.version)
                } else {
                    let mut response: ShareFetchResponse = samples::decode(sent, api.version);
                    response.unknown_tagged_fields.retain(known);
                    frame(&response, api.version)
                };
                assert_eq!(without_padding, samples::response(api, &[], 300));
            }
        }
    }

    #[test]
    fn a_response_that_ends_early_or_late_never_completes() {
        let frame = samples::response(FETCH, OWN, 30);
        let longer = [&frame, HIDDEN.as_bytes()].concat();
        for len in (4..=longer.len()).filter(|&len| len != frame.len()) {
            let (sent, complete) = stream(FETCH, &longer[..len], 7);
            assert!(!complete && !leaks(&sent), "{len}");
        }
    }

    #[test]
    fn responses_that_are_rewritten_or_too_new_do_not_stream() {
        for (key, version) in [
            (request::METADATA, 12),
            (request::API_VERSIONS, 3),
            (request::FETCH, 19),
            (request::PRODUCE, 10),
        ] {
            assert!(ResponseStream::new(Api { key, version }, 1 << 20).is_none());
        }
    }
}
