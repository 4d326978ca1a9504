//! What each fuzz target checks, and the inputs that it starts from. Run them with scripts/fuzz.

#[macro_use]
#[path = "../../tests/sim/trace.rs"]
mod trace;
#[path = "../../tests/sim/kafka/mod.rs"]
pub mod kafka;
#[path = "../../tests/sim/world/mod.rs"]
pub mod world;

#[path = "../../tests/fields/oracle.rs"]
pub mod oracle;

pub mod batches;
pub mod events;
pub mod json;
pub mod requests;
pub mod responses;
pub mod schemas;
pub mod state;

/// Writes a target's seeds into the corpus that `KDEDUP_FUZZ_CORPUS` names.
pub fn plant(seeds: fn() -> Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("KDEDUP_FUZZ_CORPUS") else { return };
    for (number, seed) in seeds().iter().enumerate() {
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Cuts an input at two-byte lengths, so that a fuzzer can move whole pieces about.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = input.split_first_chunk()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*len).into()));
        Some(piece)
    })
}

fn joined(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let with_length = |piece: &[u8]| [&(piece.len() as u16).to_be_bytes(), piece].concat();
    pieces.into_iter().flat_map(|piece| with_length(piece.as_ref())).collect()
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

/// Gives a batch the checksum that no fuzzer would find.
fn seal(batch: &mut [u8]) {
    if let Some((head, covered)) = batch.split_at_mut_checked(21) {
        head[17..].copy_from_slice(&crc32c::crc32c(covered).to_be_bytes());
    }
}
