//! The order of replies and responses, the login, and saving before anything is sent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;

use super::login::Login;
use super::replies::{Replies, Reply};
use super::upstream::{Awaited, Note, Upstream};
use super::{Exchange, ExchangeError, ExchangeLimits, Shared};
use crate::dedup::{RuleHistory, Time};
use crate::rules::{Rule, Rules};
use crate::store::memory::journal::Sink;
use crate::store::memory::{Memory, MemoryLimits};
use crate::wire::own_requests::CORRELATION_ID;
use crate::wire::request::{
    API_VERSIONS, Api, FETCH, INIT_PRODUCER_ID, METADATA, RequestHeader, SASL_AUTHENTICATE, SASL_HANDSHAKE,
};

fn framed(parts: &[&[u8]]) -> Bytes {
    let body = parts.concat();
    [&(body.len() as i32).to_be_bytes(), body.as_slice()].concat().into()
}

/// Version 0, without a client id.
fn request(key: i16, correlation_id: i32, body: &[u8]) -> Bytes {
    framed(&[&key.to_be_bytes(), &[0, 0], &correlation_id.to_be_bytes(), &[0xff, 0xff], body])
}

fn response(correlation_id: i32, error: i16) -> Bytes {
    framed(&[&correlation_id.to_be_bytes(), &error.to_be_bytes()])
}

fn reply(text: &'static str) -> Option<Reply> {
    Some(Reply { api: None, frame: text.into() })
}

fn ready(replies: &mut Replies) -> Vec<Bytes> {
    std::iter::from_fn(|| replies.poll()).map(|reply| reply.frame).collect()
}

#[test]
fn replies_leave_in_the_order_of_their_requests() {
    let mut replies = Replies::default();
    let [first, second, third] = [(); 3].map(|()| replies.reserve());
    replies.fill(third, reply("third"));
    assert!(ready(&mut replies).is_empty());
    replies.fill(first, reply("first"));
    assert_eq!(ready(&mut replies), ["first"]);
    let fourth = replies.reserve();
    replies.fill(fourth, reply("fourth"));
    replies.fill(second, reply("second"));
    assert_eq!(ready(&mut replies), ["second", "third", "fourth"]);
    assert_eq!(replies.awaited(), 0);
}

#[test]
fn a_request_without_a_reply_holds_up_no_other() {
    let mut replies = Replies::default();
    let [without_acks, second] = [(); 2].map(|()| replies.reserve());
    replies.fill(second, reply("second"));
    replies.fill(without_acks, None);
    assert_eq!(ready(&mut replies), ["second"]);
}

#[test]
fn a_streamed_response_cannot_overtake_a_reply_that_is_ready() {
    let mut replies = Replies::default();
    let [first, second] = [(); 2].map(|()| replies.reserve());
    assert!(!replies.is_next(second));
    replies.fill(first, reply("first"));
    assert!(!replies.is_next(second));
    replies.poll();
    assert!(replies.is_next(second));
}

/// After version 0 of SaslHandshake, which the broker has answered with `error`.
fn after_raw_handshake(mechanism: &str, error: i16) -> Login {
    let mut login = Login::default();
    let body = [&(mechanism.len() as i16).to_be_bytes(), mechanism.as_bytes()].concat();
    let tokens = login.begin(&request(SASL_HANDSHAKE, 1, &body), 0).unwrap().unwrap();
    login.handshake_answered(tokens, &response(1, error));
    login
}

#[test]
fn only_an_answer_that_needs_a_login_shows_one() {
    for (key, shows) in [(API_VERSIONS, false), (SASL_AUTHENTICATE, false), (METADATA, true)] {
        let mut login = Login::default();
        login.answered(Api { key, version: 1 });
        assert_eq!(login.is_shown(), shows, "API {key}");
    }
}

#[test]
fn an_answer_in_the_middle_of_a_login_shows_nothing() {
    let mut login = Login::default();
    assert!(login.begin(&request(SASL_HANDSHAKE, 1, b""), 1).unwrap().is_none());
    login.answered(Api { key: METADATA, version: 1 });
    assert!(!login.is_shown());
}

#[test]
fn reauthentication_keeps_the_client_logged_in() {
    let mut login = Login::default();
    login.shown();
    login.begin(&request(SASL_HANDSHAKE, 1, b""), 1).unwrap();
    assert!(login.is_shown());
}

#[test]
fn plain_has_one_token_even_if_it_starts_like_a_request() {
    let (mut login, token) = (after_raw_handshake("PLAIN", 0), framed(&[b"\0alice\0password"]));
    assert!(login.takes_token(&token));
    assert!(!login.takes_token(&token));
}

#[test]
fn other_mechanisms_have_tokens_until_the_first_request() {
    let (mut login, token) = (after_raw_handshake("SCRAM-SHA-256", 0), framed(&[b"n,,n=alice,r=nonce"]));
    let frames = [&token, &token, &request(METADATA, 2, b""), &token];
    assert_eq!(frames.map(|frame| login.takes_token(frame)), [true, true, false, false]);
}

#[test]
fn no_token_follows_a_failed_handshake() {
    assert!(!after_raw_handshake("PLAIN", 33).takes_token(&framed(&[b"\0alice\0password"])));
}

#[test]
fn a_token_has_at_most_one_answer_and_none_after_the_login() {
    let (mut login, token) = (after_raw_handshake("GSSAPI", 0), framed(&[b"`a Kerberos token"]));
    login.takes_token(&token);
    assert_eq!([login.takes_token_answer(), login.takes_token_answer()], [true, false]);
    login.takes_token(&token);
    login.shown();
    assert!(!login.takes_token_answer());
}

fn relay(upstream: &mut Upstream, correlation_id: i32, note: Note) -> Bytes {
    let frame = request(FETCH, correlation_id, b"");
    upstream.relay(RequestHeader::parse(&frame).unwrap(), frame.clone(), Replies::default().reserve(), note);
    frame
}

#[test]
fn a_response_answers_only_the_oldest_request() {
    let mut upstream = Upstream::default();
    relay(&mut upstream, 1, Note::None);
    relay(&mut upstream, 2, Note::None);
    assert!(upstream.answered_by(b"\0\0").is_none());
    assert_eq!(
        [2, 1, 1, 2].map(|id| upstream.answered_by(&response(id, 0)).is_some()),
        [false, true, false, true]
    );
    assert!(upstream.is_idle());
}

#[test]
fn a_client_may_use_the_proxys_own_correlation_id() {
    let (mut upstream, answer) = (Upstream::default(), response(CORRELATION_ID, 0));
    relay(&mut upstream, CORRELATION_ID, Note::None);
    upstream.ask("own".into(), Awaited::FreshId);
    assert!(matches!(upstream.answered_by(&answer), Some(Awaited::Relayed { .. })));
    assert!(matches!(upstream.answered_by(&answer), Some(Awaited::FreshId)));
}

#[test]
fn a_write_without_acks_keeps_its_place_and_awaits_nothing() {
    let mut upstream = Upstream::default();
    let first = relay(&mut upstream, 1, Note::None);
    upstream.send_unanswered("write".into());
    assert_eq!(
        [upstream.poll(), upstream.poll(), upstream.poll()],
        [Some(first), Some("write".into()), None]
    );
    assert_eq!(upstream.awaited().count(), 1);
}

#[test]
fn a_response_that_the_proxy_must_read_is_not_streamed() {
    let mut upstream = Upstream::default();
    upstream.ask("own".into(), Awaited::FreshId);
    relay(&mut upstream, 1, Note::Versions);
    relay(&mut upstream, 2, Note::None);
    for streamable in [false, false, true] {
        assert_eq!(upstream.next_plain().is_some(), streamable);
        upstream.skip();
    }
}

struct Disk {
    is_full: bool,
}

impl Sink for Disk {
    fn write(&mut self, _: &[u8]) -> io::Result<()> {
        self.give_up()
    }

    fn give_up(&mut self) -> io::Result<()> {
        if self.is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

/// Has the broker issue a producer id. Returns how saving that went, and the client's reply.
fn issue_producer_id(disk: Disk) -> (Result<(), ExchangeError>, Option<Reply>) {
    let now = Time(1_000_000);
    let limits = MemoryLimits { window_bytes: 1 << 20, ledgers: 10, producer_idle: Duration::from_secs(60) };
    let store = Memory::new(limits, (0, 0), Default::default(), Arc::default());
    let mut history = RuleHistory::default();
    history.advance(Rules::new(vec![Rule::default()]));
    store.set_history(history, now);
    store.journal.switch_to(Box::new(disk)).unwrap();
    let shared = Shared::new(store, Arc::default(), ExchangeLimits { decompressed_bytes: 0 });
    let mut exchange = Exchange::new(Arc::new(shared));

    let (no_transactional_id, timeout) = ([0xff; 2].as_slice(), [0; 4].as_slice());
    exchange.handle_request(request(INIT_PRODUCER_ID, 1, &[no_transactional_id, timeout].concat()), now);
    exchange.advance(now).now_or_never().unwrap().unwrap();
    let (throttle, error, producer_id, epoch) = ([0; 4], [0; 2], 7_i64.to_be_bytes(), [0; 2]);
    exchange.handle_response(framed(&[&1_i32.to_be_bytes(), &throttle, &error, &producer_id, &epoch]));
    (exchange.advance(now).now_or_never().unwrap(), exchange.poll_to_client())
}

#[test]
fn a_reply_leaves_only_once_what_it_rests_on_is_saved() {
    assert!(matches!(issue_producer_id(Disk { is_full: false }), (Ok(()), Some(_))));
    assert!(matches!(issue_producer_id(Disk { is_full: true }), (Err(ExchangeError::Unsaved(_)), None)));
}
