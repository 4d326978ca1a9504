//! Lets the simulation switch a safeguard off, to show that it then finds a broken promise.
//! Without the `internals` feature every safeguard is a constant.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    /// Only a committed twin justifies a drop.
    CommittedTwin,
    /// A wholly dropped batch is not acknowledged ahead of an earlier one.
    AcknowledgeInOrder,
    /// A decision is saved before anything that rests on it is sent.
    SaveFirst,
    /// A producer's sequences are trusted only if its id was seen issued.
    NeverGuess,
    /// A broker without state for a producer gets only that producer's first batch.
    FirstBatchAlone,
    /// A transaction's claims are remembered only by a commit that nothing has put in doubt.
    Seal,
    /// A twin below its key's floor justifies no drop.
    Floors,
}

#[cfg(feature = "internals")]
thread_local! {
    static SWITCHED_OFF: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[inline]
    pub fn holds(self) -> bool {
        #[cfg(feature = "internals")]
        if SWITCHED_OFF.get() == Some(self) {
            return false;
        }
        true
    }

    /// For this thread only.
    #[cfg(feature = "internals")]
    pub fn switch_off(safeguard: Option<Self>) {
        SWITCHED_OFF.set(safeguard);
    }
}
