//! Whether the client has logged in. The login itself is the broker's business, and only relayed.

use crate::wire::WireError;
use crate::wire::request::{self, Api, RequestHeader};

#[derive(Default)]
pub struct Login {
    state: State,
    expected: Option<RawTokens>,
    unanswered_tokens: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// Any answer to an ordinary request shows that none is needed.
    #[default]
    NotBegun,
    /// In the middle of a login a broker answers any request, with an error, before it closes. So
    /// only the proxy's own question can show that this one has succeeded.
    Begun,
    Shown,
}

/// After version 0 of the handshake, tokens follow without a header.
#[derive(Clone, Copy)]
pub enum RawTokens {
    /// PLAIN's only token may start like a request.
    One,
    /// Every other mechanism's tokens start with another byte than a request, whose key is small.
    UntilRequest,
}

impl Login {
    pub fn is_shown(&self) -> bool {
        self.state == State::Shown
    }

    pub fn shown(&mut self) {
        self.state = State::Shown;
    }

    /// Takes in a SaslHandshake request. Returns the raw tokens that follow if it succeeds.
    pub fn begin(&mut self, frame: &[u8], version: i16) -> Result<Option<RawTokens>, WireError> {
        if self.state == State::NotBegun {
            self.state = State::Begun;
        }
        if version > 0 {
            return Ok(None);
        }
        Ok(Some(if request::sasl_mechanism(frame)? == b"PLAIN" {
            RawTokens::One
        } else {
            RawTokens::UntilRequest
        }))
    }

    pub fn handshake_answered(&mut self, tokens: RawTokens, frame: &[u8]) {
        if request::response_body(frame, false).and_then(|mut body| body.i16()) == Ok(0) {
            self.expected = Some(tokens);
        }
    }

    /// The broker has answered a relayed request.
    pub fn answered(&mut self, api: Api) {
        if self.state == State::NotBegun && api.needs_login() {
            self.shown();
        }
    }

    /// Whether the client's frame is a raw token.
    pub fn takes_token(&mut self, frame: &[u8]) -> bool {
        let like_request =
            || RequestHeader::parse(frame).is_ok_and(|header| (0..256).contains(&header.api.key));
        match self.expected.take() {
            Some(RawTokens::UntilRequest) if !like_request() => self.expected = Some(RawTokens::UntilRequest),
            Some(RawTokens::One) => {}
            _ => return false,
        }
        self.unanswered_tokens += 1;
        true
    }

    /// Whether a frame that answers no request can answer a token. Kerberos's last gets no answer.
    pub fn takes_token_answer(&mut self) -> bool {
        let left = self.unanswered_tokens.checked_sub(1).filter(|_| !self.is_shown());
        left.map(|left| self.unanswered_tokens = left).is_some()
    }
}
