//! Cuts received bytes into frames. It holds only what has arrived, and nothing between frames.

use bytes::Bytes;

use crate::proxy::failure::FrameError;

const PREFIX: usize = 4;

#[derive(Debug, Default)]
pub struct Inbox {
    /// From `start` on: the beginning of a frame, or more if frames were not taken at once.
    kept: Vec<u8>,
    start: usize,
    /// The length of the next frame, if the budget has set that much aside.
    set_aside: usize,
    speaks_kafka: bool,
}

impl Inbox {
    pub fn len(&self) -> usize {
        self.kept.len() - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the budget is charged.
    pub fn weight(&self) -> usize {
        self.kept.capacity().max(self.set_aside)
    }

    pub fn set_aside(&mut self, frame_len: usize) {
        self.set_aside = frame_len;
    }

    /// The next frame's length with its prefix, once the prefix has arrived.
    pub fn next_len(&self, fresh: &[u8], limit: usize) -> Result<Option<usize>, FrameError> {
        let mut bytes = self.kept[self.start..].iter().chain(fresh).copied();
        let (Some(a), Some(b), Some(c), Some(d)) = (bytes.next(), bytes.next(), bytes.next(), bytes.next())
        else {
            return Ok(None);
        };
        let prefix = [a, b, c, d];
        if !self.speaks_kafka
            && let Some(other) = FrameError::other_protocol(&prefix)
        {
            return Err(other);
        }
        let declared = i32::from_be_bytes(prefix);
        match usize::try_from(declared) {
            Err(_) => Err(FrameError::Negative(declared)),
            Ok(declared) if declared > limit => Err(FrameError::TooLarge { declared, limit }),
            Ok(declared) => Ok(Some(PREFIX + declared)),
        }
    }

    /// Takes the next frame, of length `len`, out of what was kept and then `fresh`. If it is not all
    /// here, keeps the rest of `fresh`.
    pub fn take_frame(&mut self, len: usize, fresh: &mut &[u8]) -> Option<Bytes> {
        let (own, later) = fresh.split_at(len.saturating_sub(self.len()).min(fresh.len()));
        *fresh = later;
        // Each frame gets an allocation of its own, so that holding one pins no other.
        let frame = if own.len() == len {
            Bytes::copy_from_slice(own)
        } else {
            self.append(own, len);
            if self.len() < len {
                return None;
            }
            self.split_front(len)
        };
        (self.set_aside, self.speaks_kafka) = (0, true);
        Some(frame)
    }

    /// Keeps bytes that cannot be taken yet.
    pub fn keep(&mut self, fresh: &[u8]) {
        self.append(fresh, 0);
    }

    pub fn take_all(&mut self) -> Bytes {
        (self.set_aside, self.speaks_kafka) = (0, true);
        Bytes::from(std::mem::take(&mut self.kept)).slice(std::mem::take(&mut self.start)..)
    }

    fn append(&mut self, bytes: &[u8], frame_len: usize) {
        if bytes.is_empty() {
            return;
        }
        if self.start > 0 {
            self.kept = self.kept.split_off(std::mem::take(&mut self.start));
        }
        let needed = self.kept.len() + bytes.len();
        if needed > self.kept.capacity() {
            self.kept.reserve_exact((2 * needed).min(frame_len).max(needed) - self.kept.len());
        }
        self.kept.extend_from_slice(bytes);
    }

    fn split_front(&mut self, len: usize) -> Bytes {
        if self.start == 0 && self.kept.len() == len {
            return std::mem::take(&mut self.kept).into();
        }
        let frame = Bytes::copy_from_slice(&self.kept[self.start..][..len]);
        self.start += len;
        if self.is_empty() {
            (self.kept, self.start) = (Vec::new(), 0);
        }
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(len: usize, fill: u8) -> Vec<u8> {
        [&(len as u32).to_be_bytes()[..], &vec![fill; len]].concat()
    }

    #[test]
    fn frames_come_out_whole_however_they_are_cut_and_held_up() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sent: Vec<_> = (0..20).map(|fill| frame(random.usize(..60), fill)).collect();
            let (mut inbox, mut taken) = (Inbox::default(), Vec::new());
            let bytes = sent.concat();
            let mut pieces = bytes.chunks(random.usize(1..200));
            while taken.len() < sent.len() {
                let mut fresh = pieces.next().unwrap_or_default();
                for _ in 0..random.usize(..4) {
                    let len = inbox.next_len(fresh, 60).unwrap();
                    taken.extend(len.and_then(|len| inbox.take_frame(len, &mut fresh)));
                }
                inbox.keep(fresh);
            }
            assert_eq!(taken, sent, "seed {seed}");
            assert_eq!(inbox.weight(), 0, "seed {seed}");
        }
    }

    #[test]
    fn memory_follows_the_bytes_received() {
        let mut inbox = Inbox::default();
        let mut fresh: &[u8] = &[6, 0, 0, 0, 1, 2, 3];
        let len = inbox.next_len(fresh, 100 << 20).unwrap().unwrap();
        assert_eq!(inbox.take_frame(len, &mut fresh), None);
        assert!(inbox.weight() <= 14);
    }

    #[test]
    fn what_is_not_a_frame_is_named() {
        let verdict = |start: &[u8]| Inbox::default().next_len(start, 1000).unwrap_err();
        assert_eq!(verdict(&[0x16, 3, 1, 2]), FrameError::Tls);
        assert_eq!(verdict(b"GET / HTTP/1.1"), FrameError::Http);
        assert_eq!(verdict(b"PROXY TCP4"), FrameError::ProxyProtocol);
        assert_eq!(verdict(&[0xff; 4]), FrameError::Negative(-1));
        assert_eq!(verdict(&1001_u32.to_be_bytes()), FrameError::TooLarge { declared: 1001, limit: 1000 });
    }
}
