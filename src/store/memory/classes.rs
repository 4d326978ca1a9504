//! Expiry classes. A slot does not say whose window it is in, only how long it lasts.

use crate::dedup::Time;

/// Of entries that are being copied to a slice. They last as long as any, in case that fails.
pub const FREEZING: u8 = 63;
/// The rest are kept for rules without a limit.
const SHARES_MAX: usize = 40;

/// The first is unused, so that a slot of zeros is vacant.
pub struct Classes([Class; 64]);

#[derive(Clone, Copy, Default)]
struct Class {
    /// Zero while it is free.
    span_ms: u64,
    share: u64,
    horizon: Time,
}

impl Default for Classes {
    fn default() -> Self {
        Self([Class::default(); 64])
    }
}

impl Classes {
    /// With too many shares, a further one goes without a class of its own.
    pub fn find(&mut self, span_ms: u64, share: u64) -> u8 {
        let (classes, usable) = (&mut self.0, 1..usize::from(FREEZING));
        let exact =
            |share| usable.clone().find(|&at| (classes[at].span_ms, classes[at].share) == (span_ms, share));
        let has_room = classes.iter().filter(|class| class.share != 0).count() < SHARES_MAX;
        let share = if has_room || exact(share).is_some() { share } else { 0 };
        let free = || usable.clone().find(|&at| classes[at].span_ms == 0);
        let nearest = || {
            let common = usable.clone().filter(|&at| classes[at].share == 0);
            common.min_by_key(|&at| (classes[at].span_ms < span_ms, classes[at].span_ms.abs_diff(span_ms)))
        };
        let at = exact(share).or_else(free).or_else(nearest).unwrap_or(1);
        if classes[at].span_ms == 0 {
            classes[at].share = share;
        }
        for at in [at, FREEZING.into()] {
            classes[at].span_ms = classes[at].span_ms.max(span_ms);
        }
        at as u8
    }

    pub fn raise_horizon(&mut self, (class, share): (u8, u64), horizon: Time) {
        let class = &mut self.0[usize::from(class)];
        if class.share == share {
            class.horizon = class.horizon.max(horizon);
        }
    }

    pub fn spans_ms(&self) -> [u64; 64] {
        self.0.map(|class| class.span_ms)
    }

    /// Entries dated before these are dead.
    pub fn cutoffs(&self, now: Time) -> [Time; 64] {
        self.0.map(|class| Time(now.0.saturating_sub(class.span_ms)).max(class.horizon))
    }
}
