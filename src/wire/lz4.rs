//! The header of an lz4 frame: a magic number, flags, the size of its blocks, perhaps its own size, and a checksum.

use super::WireError;

const FLAGS_AT: usize = 4;
const BLOCK_SIZE_AT: usize = 5;
const HAS_CONTENT_SIZE: u8 = 0x08;
/// 64 KiB, 256 KiB, 1 MiB and 4 MiB.
const BLOCK_SIZES: [u8; 4] = [0x40, 0x50, 0x60, 0x70];

/// The header, and what follows it.
pub fn split(frame: &[u8]) -> Result<(&[u8], &[u8]), WireError> {
    let has_size = frame.get(FLAGS_AT).is_some_and(|flags| flags & HAS_CONTENT_SIZE != 0);
    frame.split_at_checked(if has_size { 15 } else { 7 }).ok_or(WireError::Truncated)
}

/// The header with the checksum that it should have.
pub fn sealed(mut header: Vec<u8>) -> Vec<u8> {
    header.pop();
    let checksum = xxhash_rust::xxh32::xxh32(header.get(FLAGS_AT..).unwrap_or_default(), 0) >> 8;
    header.push(checksum as u8);
    header
}

/// As `split`, with each smaller size of block declared, ascending. Nothing unless the header is sound.
pub fn with_smaller_blocks(frame: &[u8]) -> impl Iterator<Item = (Vec<u8>, &[u8])> {
    let declared = BLOCK_SIZES.iter().position(|size| frame.get(BLOCK_SIZE_AT) == Some(size));
    BLOCK_SIZES.into_iter().take(declared.unwrap_or(0)).filter_map(|size| {
        let (header, blocks) = split(frame).ok()?;
        let mut smaller = Some(sealed(header.to_vec())).filter(|sound| sound == header)?;
        *smaller.get_mut(BLOCK_SIZE_AT)? = size;
        Some((sealed(smaller), blocks))
    })
}
