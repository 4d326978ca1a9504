//! The story of a run, for when one seed is replayed.

use std::cell::Cell;

thread_local! {
    /// The time of the step being told, while a story is wanted.
    pub static TELLING: Cell<Option<u64>> = const { Cell::new(None) };
}

macro_rules! note {
    ($($words:tt)*) => {
        if let Some(now) = crate::trace::TELLING.get() {
            println!("{now:>7} {}", format_args!($($words)*));
        }
    };
}
