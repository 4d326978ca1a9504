//! The hash that stands for an identity.

use std::fmt;

/// 96 bits of seeded xxh3. Two identities that share one are taken to be the same, so it is never
/// shortened: among ten billion identities a new one collides with a chance of about 10^-19.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fingerprint([u8; Self::LEN]);

impl Fingerprint {
    pub const LEN: usize = 12;

    #[inline]
    pub fn of(identity: &[u8], seed: u64) -> Self {
        Self::from_bits(xxhash_rust::xxh3::xxh3_128_with_seed(identity, seed))
    }

    /// Keeps the low 96 bits.
    #[inline]
    pub fn from_bits(bits: u128) -> Self {
        let [bytes @ .., _, _, _, _] = bits.to_le_bytes();
        Self(bytes)
    }

    #[inline]
    pub fn bits(self) -> u128 {
        let [low @ .., a, b, c, d] = self.0;
        u128::from(u64::from_le_bytes(low)) | u128::from(u32::from_le_bytes([a, b, c, d])) << 64
    }

    /// Moves the identity into a space of its own, such as one topic's or one partition's.
    /// A salt does this, not another seed: xxh3 folds its seed into short inputs, so two seeds
    /// give fingerprints that are only 64 bits apart.
    #[inline]
    pub fn salted(self, salt: u128) -> Self {
        Self::from_bits(self.bits() ^ salt)
    }

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:024x}", self.bits())
    }
}

impl std::str::FromStr for Fingerprint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let bits = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 2 * Self::LEN);
        bits.map(Self::from_bits).ok_or("a fingerprint has 24 hexadecimal digits")
    }
}
