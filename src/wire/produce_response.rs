//! Produce responses: read from a broker, and written for a client.

use bytes::{BufMut, Bytes};

use super::WireError;
use super::produce::{FLEXIBLE_FROM, read_topic, write_topic};
use super::request::response_body;
use super::write::FrameWriter;

#[derive(Debug)]
pub struct ProduceResponse<'a> {
    /// Each with its topic's name or id, and its partition.
    pub answers: Vec<(&'a [u8], i32, Answer)>,
    pub throttle_ms: i32,
    /// The response's tagged fields, which hold the endpoints of new leaders. Empty if it has none.
    pub tags: &'a [u8],
}

/// What a client is told about one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub error: i16,
    pub base_offset: i64,
    pub log_append_time: i64,
    pub log_start_offset: i64,
    /// Indexes into the batch, each with its message.
    pub record_errors: Vec<(i32, Option<Vec<u8>>)>,
    pub message: Option<Vec<u8>>,
    /// Tagged fields, which name a new leader. Empty if there are none.
    pub tags: Vec<u8>,
}

impl Answer {
    pub fn success(base_offset: i64) -> Self {
        Self { base_offset, ..Self::failure(0, None) }
    }

    pub fn failure(error: i16, message: Option<&str>) -> Self {
        Self {
            error,
            base_offset: -1,
            log_append_time: -1,
            log_start_offset: -1,
            record_errors: Vec::new(),
            message: message.map(|text| text.as_bytes().to_vec()),
            tags: Vec::new(),
        }
    }
}

impl<'a> ProduceResponse<'a> {
    pub fn parse(frame: &'a [u8], version: i16) -> Result<Self, WireError> {
        let mut body = response_body(frame, version >= FLEXIBLE_FROM)?;
        let mut answers = Vec::new();
        for _ in 0..body.count()? {
            let topic = read_topic(&mut body, version)?;
            for _ in 0..body.count()? {
                let partition = body.i32()?;
                let mut answer = Answer::failure(body.i16()?, None);
                answer.base_offset = body.i64()?;
                if version >= 2 {
                    answer.log_append_time = body.i64()?;
                }
                if version >= 5 {
                    answer.log_start_offset = body.i64()?;
                }
                if version >= 8 {
                    for _ in 0..body.count()? {
                        answer.record_errors.push((body.i32()?, body.string()?.map(Vec::from)));
                        body.tags()?;
                    }
                    answer.message = body.string()?.map(Vec::from);
                }
                answer.tags = unless_none(body.tags()?).to_vec();
                answers.push((topic, partition, answer));
            }
            body.tags()?;
        }
        let throttle_ms = if version >= 1 { body.i32()? } else { 0 };
        Ok(Self { answers, throttle_ms, tags: unless_none(body.tags()?) })
    }

    pub fn encode(&self, version: i16, correlation_id: i32) -> Bytes {
        let mut frame = FrameWriter::new(version >= FLEXIBLE_FROM, 32 + 80 * self.answers.len());
        frame.out.put_i32(correlation_id);
        frame.tags(&[]);
        let topics = || self.answers.chunk_by(|a, b| a.0 == b.0);
        frame.count(topics().count());
        for answers in topics() {
            write_topic(&mut frame, answers.first().map_or(&[], |first| first.0), version);
            frame.count(answers.len());
            for (_, partition, answer) in answers {
                frame.out.put_i32(*partition);
                write_answer(&mut frame, answer, version);
            }
            frame.tags(&[]);
        }
        if version >= 1 {
            frame.out.put_i32(self.throttle_ms);
        }
        frame.tags(self.tags);
        frame.finish()
    }
}

fn write_answer(frame: &mut FrameWriter, answer: &Answer, version: i16) {
    frame.out.put_i16(answer.error);
    frame.out.put_i64(answer.base_offset);
    if version >= 2 {
        frame.out.put_i64(answer.log_append_time);
    }
    if version >= 5 {
        frame.out.put_i64(answer.log_start_offset);
    }
    if version >= 8 {
        frame.count(answer.record_errors.len());
        for (index, message) in &answer.record_errors {
            frame.out.put_i32(*index);
            frame.string(message.as_deref());
            frame.tags(&[]);
        }
        frame.string(answer.message.as_deref());
    }
    frame.tags(&answer.tags);
}

fn unless_none(tags: &[u8]) -> &[u8] {
    if tags == [0] { &[] } else { tags }
}
