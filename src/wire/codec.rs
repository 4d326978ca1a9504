//! The five codecs, with a limit on what they may produce.

use std::cell::RefCell;
use std::io::{self, Read, Write};

use super::read::Reader;
use super::{WireError, lz4};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 * 1024;
const CORRUPT: WireError = WireError::Invalid("its records do not decompress");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Gzip,
    /// One block, as librdkafka and franz-go write it.
    SnappyRaw,
    /// Blocks behind a header, as the Java client writes them.
    SnappyXerial,
    Lz4,
    Zstd,
}

/// How hard to compress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Fast,
    Thorough,
}

/// Setting a codec up costs more than running it on a typical batch, so each thread keeps these.
#[derive(Default)]
struct Contexts {
    snappy: Option<snap::raw::Encoder>,
    zstd_in: Option<zstd::bulk::Decompressor<'static>>,
    zstd_out: Option<zstd::bulk::Compressor<'static>>,
    lz4_out: Option<lz4_flex::frame::FrameEncoder<Vec<u8>>>,
}

thread_local! {
    static CONTEXTS: RefCell<Contexts> = RefCell::default();
}

impl Codec {
    pub fn detect(attributes: i16, payload: &[u8]) -> Result<Self, WireError> {
        Ok(match attributes & 7 {
            0 => Self::None,
            1 => Self::Gzip,
            2 if payload.starts_with(XERIAL_MAGIC) => Self::SnappyXerial,
            2 => Self::SnappyRaw,
            3 => Self::Lz4,
            4 => Self::Zstd,
            _ => return Err(WireError::Invalid("its codec is unknown")),
        })
    }

    /// The low bits of a batch's attributes.
    #[cfg(feature = "internals")]
    pub fn id(self) -> i16 {
        match self {
            Self::None => 0,
            Self::Gzip => 1,
            Self::SnappyRaw | Self::SnappyXerial => 2,
            Self::Lz4 => 3,
            Self::Zstd => 4,
        }
    }

    pub fn decompress(self, payload: &[u8], limit: usize) -> Result<Vec<u8>, WireError> {
        let mut plain = Vec::with_capacity(payload.len().saturating_mul(4).clamp(32 * 1024, 1 << 20));
        match self {
            Self::None => read_up_to(payload, limit, &mut plain)?,
            Self::Gzip => read_up_to(flate2::bufread::MultiGzDecoder::new(payload), limit, &mut plain)?,
            Self::SnappyRaw => snappy_block(payload, limit, &mut plain)?,
            Self::SnappyXerial => {
                let mut blocks = Reader::new(payload, false);
                blocks.take(XERIAL_MAGIC.len() + XERIAL_VERSIONS.len())?;
                while !blocks.rest().is_empty() {
                    snappy_block(blocks.bytes()?.ok_or(CORRUPT)?, limit, &mut plain)?;
                }
            }
            Self::Lz4 => lz4_frames(payload, limit, &mut plain)?,
            Self::Zstd => zstd_frames(payload, limit, &mut plain)?,
        }
        Ok(plain)
    }

    pub fn compress(self, plain: &[u8], effort: Effort, out: &mut Vec<u8>) -> io::Result<()> {
        CONTEXTS.with_borrow_mut(|contexts| match self {
            Self::None => out.write_all(plain),
            Self::Gzip => {
                let level = flate2::Compression::new(if effort == Effort::Fast { 1 } else { 9 });
                let mut encoder = flate2::write::GzEncoder::new(out, level);
                encoder.write_all(plain)?;
                encoder.try_finish()
            }
            Self::SnappyRaw => out.write_all(&contexts.snappy().compress_vec(plain)?),
            Self::SnappyXerial => {
                out.extend_from_slice(XERIAL_MAGIC);
                out.extend_from_slice(&XERIAL_VERSIONS);
                for block in plain.chunks(XERIAL_BLOCK_BYTES) {
                    let block = contexts.snappy().compress_vec(block)?;
                    out.extend_from_slice(&(block.len() as u32).to_be_bytes());
                    out.extend_from_slice(&block);
                }
                Ok(())
            }
            Self::Lz4 => {
                // An encoder that has been used begins no frame for empty input.
                let used = contexts.lz4_out.take().filter(|_| !plain.is_empty());
                let mut encoder = used.unwrap_or_else(|| {
                    // Kafka reads independent blocks only, which is this library's default.
                    let info =
                        lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                    lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new())
                });
                std::mem::swap(encoder.get_mut(), out);
                let written = encoder.write_all(plain).and_then(|()| Ok(encoder.try_finish()?));
                std::mem::swap(encoder.get_mut(), out);
                contexts.lz4_out = written.is_ok().then_some(encoder);
                written
            }
            Self::Zstd if effort == Effort::Thorough => out.write_all(&zstd::bulk::compress(plain, 9)?),
            Self::Zstd => {
                let compressor = match &mut contexts.zstd_out {
                    Some(compressor) => compressor,
                    vacant => vacant.insert(zstd::bulk::Compressor::new(1)?),
                };
                out.write_all(&compressor.compress(plain)?)
            }
        })
    }
}

impl Contexts {
    fn snappy(&mut self) -> &mut snap::raw::Encoder {
        self.snappy.get_or_insert_with(snap::raw::Encoder::new)
    }
}

fn read_up_to(decoder: impl Read, limit: usize, plain: &mut Vec<u8>) -> Result<(), WireError> {
    decoder.take((limit as u64).saturating_add(1)).read_to_end(plain).map_err(|_| CORRUPT)?;
    if plain.len() > limit { Err(WireError::TooLarge { limit }) } else { Ok(()) }
}

fn snappy_block(block: &[u8], limit: usize, plain: &mut Vec<u8>) -> Result<(), WireError> {
    let len = snap::raw::decompress_len(block).map_err(|_| CORRUPT)?;
    let start = plain.len();
    if len > limit - start {
        return Err(WireError::TooLarge { limit });
    }
    // Three bytes of snappy yield at most 64, so a larger claim is false and gets no memory.
    if len / 22 > block.len() {
        return Err(CORRUPT);
    }
    plain.resize(start + len, 0);
    let room = plain.get_mut(start..).ok_or(CORRUPT)?;
    snap::raw::Decoder::new().decompress(block, room).map(drop).map_err(|_| CORRUPT)
}

fn lz4_frames(payload: &[u8], limit: usize, plain: &mut Vec<u8>) -> Result<(), WireError> {
    // The decoder zeroes a whole block of the declared size. Go's lz4 declares 4 MiB, which takes milliseconds.
    for (header, blocks) in lz4::with_smaller_blocks(payload) {
        match read_up_to(lz4_flex::frame::FrameDecoder::new(header.as_slice().chain(blocks)), limit, plain) {
            Err(CORRUPT) => plain.clear(),
            outcome => return outcome,
        }
    }
    read_up_to(lz4_flex::frame::FrameDecoder::new(payload), limit, plain)
}

fn zstd_frames(payload: &[u8], limit: usize, plain: &mut Vec<u8>) -> Result<(), WireError> {
    // Most batches fit the buffer as it is, and then the decoder needs no window of its own.
    let fitted = CONTEXTS.with_borrow_mut(|contexts| {
        let decompressor = contexts.zstd_in.get_or_insert_with(Default::default);
        decompressor.decompress_to_buffer(payload, plain).is_ok_and(|len| len <= limit)
    });
    if fitted {
        return Ok(());
    }
    plain.clear();
    read_up_to(zstd::Decoder::with_buffer(payload).map_err(|_| CORRUPT)?, limit, plain)
}
