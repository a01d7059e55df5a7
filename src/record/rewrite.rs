//! The changes that compaction and uplinks make to a stored batch. Record times stay as they are.

use std::ops::{ControlFlow, Range};

use super::header::{at, attribute, seal, set};
use super::{
    Builder, Codec, HEADER_LEN, Header, Invalid, Levels, NO_TIMESTAMP, for_each_record, plain,
    varint,
};

/// Makes `out` the batch with only the records for which `stays`, called for each in order, is true.
pub fn retain(
    batch: &[u8],
    levels: Levels,
    mut stays: impl FnMut() -> bool,
    out: &mut Vec<u8>,
) -> Result<(), Invalid> {
    let (header, _) = Header::of_whole_batch(batch)?;
    let (mut count, mut max_timestamp) = (0_i32, NO_TIMESTAMP);
    out.clear();
    out.extend_from_slice(header.0);
    for_each_record(batch, |record| {
        if stays() {
            varint::put_signed(out, record.body.len() as i64);
            out.extend_from_slice(record.body);
            (count, max_timestamp) = (count + 1, max_timestamp.max(record.timestamp));
        }
        ControlFlow::Continue(())
    })?;
    let codec = header.known_codec()?;
    if codec != Codec::None {
        let records = out.split_off(HEADER_LEN);
        plain::compress(codec, levels, &records, out);
    }
    set(out, at::RECORD_COUNT, count.to_be_bytes());
    set(out, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
    seal(out);
    Ok(())
}

/// Makes a batch end at `next_offset`, as if its last records had been removed.
pub fn widen(batch: &mut [u8], next_offset: i64) {
    let header = Header::parse(batch).expect("the batch is whole");
    if header.next_offset() != next_offset {
        let delta = i32::try_from(next_offset - 1 - header.base_offset()).expect("the span fits");
        set(batch, at::LAST_OFFSET_DELTA, delta.to_be_bytes());
        seal(batch);
    }
}

/// A batch of no records, which takes consumers past `offsets`.
pub fn empty_batch(offsets: Range<i64>, leader_epoch: i32) -> Vec<u8> {
    let mut batch = Vec::from(Builder::new(Codec::None).finish());
    set(&mut batch, at::BASE_OFFSET, offsets.start.to_be_bytes());
    set(&mut batch, at::LEADER_EPOCH, leader_epoch.to_be_bytes());
    widen(&mut batch, offsets.end);
    batch
}

/// A marker with the time at which it may go, which Kafka's format keeps as the base timestamp.
pub fn with_delete_horizon(marker: &[u8], horizon: i64) -> Result<Vec<u8>, Invalid> {
    let (header, _) = Header::of_whole_batch(marker)?;
    let mut batch = header.0.to_vec();
    for_each_record(marker, |record| {
        let mut body = vec![0];
        varint::put_signed(&mut body, record.timestamp.wrapping_sub(horizon));
        body.extend_from_slice(record.after_timestamp());
        varint::put_signed(&mut batch, body.len() as i64);
        batch.extend(body);
        ControlFlow::Continue(())
    })?;
    set(
        &mut batch,
        at::ATTRIBUTES,
        (header.attributes() | attribute::DELETE_HORIZON).to_be_bytes(),
    );
    set(&mut batch, at::BASE_TIMESTAMP, horizon.to_be_bytes());
    seal(&mut batch);
    Ok(batch)
}

/// Makes a batch one to be produced: in the transaction of a producer id, epoch and first sequence,
/// or else by nobody. Its records are not touched.
pub fn relabel(batch: &mut [u8], producer: Option<(i64, i16, i32)>) {
    let codec = Header::parse(batch).expect("the batch is whole").attributes() & attribute::CODEC;
    let flags = producer.map_or(0, |_| attribute::TRANSACTIONAL);
    let (id, epoch, sequence) = producer.unwrap_or((-1, -1, -1));
    set(batch, at::BASE_OFFSET, 0_i64.to_be_bytes());
    set(batch, at::LEADER_EPOCH, (-1_i32).to_be_bytes());
    set(batch, at::ATTRIBUTES, (codec | flags).to_be_bytes());
    set(batch, at::PRODUCER_ID, id.to_be_bytes());
    set(batch, at::PRODUCER_EPOCH, epoch.to_be_bytes());
    set(batch, at::BASE_SEQUENCE, sequence.to_be_bytes());
    seal(batch);
}
