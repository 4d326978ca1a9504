//! The client gets its replies in the order of its requests, whenever each is ready.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::wire::request::Api;

#[derive(Debug)]
pub struct Reply {
    /// `None` for a raw SASL token.
    pub api: Option<Api>,
    pub frame: Bytes,
}

/// A request's place in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u64);

#[derive(Default)]
pub struct Replies {
    /// From the oldest request that is not finished. A finished one may have no reply.
    slots: VecDeque<State>,
    first: u64,
    ready: VecDeque<Reply>,
}

enum State {
    Awaited,
    Finished(Option<Reply>),
}

impl Replies {
    pub fn reserve(&mut self) -> Slot {
        self.slots.push_back(State::Awaited);
        Slot(self.first + self.slots.len() as u64 - 1)
    }

    pub fn fill(&mut self, slot: Slot, reply: Option<Reply>) {
        if let Some(state) = self.slots.get_mut(slot.0.wrapping_sub(self.first) as usize) {
            *state = State::Finished(reply);
        }
        while let Some(State::Finished(reply)) =
            self.slots.pop_front_if(|state| matches!(state, State::Finished(_)))
        {
            self.ready.extend(reply);
            self.first += 1;
        }
    }

    /// For what answers no request.
    pub fn push(&mut self, reply: Reply) {
        self.ready.push_back(reply);
    }

    pub fn poll(&mut self) -> Option<Reply> {
        self.ready.pop_front()
    }

    pub fn is_next(&self, slot: Slot) -> bool {
        slot.0 == self.first && self.ready.is_empty()
    }

    pub fn awaited(&self) -> usize {
        self.slots.len()
    }
}
