//! Turns stored batches into ones that upstream takes. Most go as they are.

use std::ops::ControlFlow;

use bytes::BytesMut;
use smallvec::SmallVec;

use super::times::{self, Times};
use crate::client::Aborted;
use crate::record::{self, Builder, Codec, HEADER_LEN, Header, Invalid, Record};

/// Half of Kafka's default `max.message.bytes`.
const MERGED_BYTES_MAX: usize = 512 << 10;
/// A batch of this size gains little from being merged.
const LARGE_BYTES: usize = 64 << 10;
/// The most that the lengths and deltas of a record, or of one header, take.
const FRAMING_BYTES: usize = 32;

pub struct Terms {
    /// With [`Codec::None`], records keep their codec.
    pub codec: Codec,
    /// A single record may exceed it.
    pub batch_bytes_max: usize,
    pub records_max: usize,
    pub stop_offset: i64,
    /// From here on, only a repair leaves an empty batch.
    pub compacted_until: i64,
    pub times: Times,
    /// It stops once it has made this much.
    pub budget: usize,
}

/// An offset, and the CRC of the stored batch that has the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub offset: i64,
    pub check: u32,
}

/// One batch to send. It lacks its producer.
pub struct Parcel {
    pub batch: BytesMut,
    pub records: usize,
    pub restamped: usize,
    pub end: Place,
}

#[derive(Default)]
pub struct Packed {
    pub parcels: Vec<Parcel>,
    /// After all that was packed or passed over, unless that is nothing.
    pub end: Option<Place>,
    pub bytes: usize,
    /// Of the stored batches that were finished.
    pub stored_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the batch at offset {0} has a wrong checksum")]
    Checksum(i64),
    #[error("the batch at offset {0} cannot be read: {1}")]
    Invalid(i64, Invalid, Place),
    #[error("a repair has given up the records before offset {}", .0.offset)]
    Repaired(Place),
}

/// Records that are being gathered into a new batch.
struct Draft {
    builder: Builder,
    codec: Codec,
    restamped: usize,
    end: Place,
}

struct Packer<'a> {
    terms: &'a Terms,
    from: i64,
    draft: Option<Draft>,
    packed: Packed,
}

/// The committed records of `stored`, from offset `from`. Only what is unreadable right there is an
/// error, so that all before it goes.
pub fn pack(
    stored: BytesMut,
    from: i64,
    aborted: Aborted,
    terms: &Terms,
) -> Result<Packed, Unreadable> {
    let mut packer = Packer { terms, from, draft: None, packed: Packed::default() };
    let outcome = packer.take_all(stored, aborted);
    packer.flush();
    let mut packed = packer.packed;
    // A batch may turn out invalid after some of its records.
    let ends = packed.end.into_iter().chain(packed.parcels.last().map(|last| last.end));
    packed.end = ends.max_by_key(|end| end.offset);
    match outcome {
        Err(error) if packed.end.is_none() => Err(error),
        _ => Ok(packed),
    }
}

fn end_of(header: Header<'_>) -> Place {
    Place { offset: header.next_offset(), check: header.crc() }
}

impl Packer<'_> {
    fn take_all(&mut self, mut stored: BytesMut, mut aborted: Aborted) -> Result<(), Unreadable> {
        while !self.is_full() {
            let Some(size) = record::batches(&stored).next().map(<[u8]>::len) else { break };
            let batch = stored.split_to(size);
            let header = Header::parse(&batch).expect("the batch is whole");
            let (first, end) = (header.base_offset(), end_of(header));
            if first >= self.terms.stop_offset {
                break;
            }
            // It gets a new checksum, which would hide any damage from upstream.
            if !record::crc_matches(&batch) {
                return Err(Unreadable::Checksum(first));
            }
            if header.record_count() == 0 && first >= self.terms.compacted_until {
                return Err(Unreadable::Repaired(end));
            }
            let reached = if aborted.covers(&batch) || header.is_control() {
                end
            } else if self.goes_as_it_is(&batch, header) {
                let records = header.record_count() as usize;
                self.flush();
                self.add(Parcel { batch, records, restamped: 0, end });
                end
            } else {
                self.encode(&batch, header).map_err(|why| Unreadable::Invalid(first, why, end))?
            };
            self.packed.end = Some(reached);
            if reached != end {
                break;
            }
            self.packed.stored_bytes += size;
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        let drafted = self.draft.as_ref().map_or(0, |draft| draft.builder.plain_bytes());
        self.packed.bytes + drafted >= self.terms.budget
    }

    fn goes_as_it_is(&self, batch: &[u8], header: Header<'_>) -> bool {
        let (terms, count) = (self.terms, header.record_count());
        let is_large = batch.len() >= LARGE_BYTES;
        // Upstream takes one batch of a partition at a time, so small ones are slow.
        let is_best = match (header.codec(), terms.codec) {
            (Some(Codec::None), Codec::None) => is_large,
            (Some(Codec::None), _) => false,
            (_, wanted) => wanted == Codec::None || is_large,
        };
        is_best
            && i64::from(count) == header.next_offset() - header.base_offset()
            && (self.from <= header.base_offset() && header.next_offset() <= terms.stop_offset)
            && (batch.len() <= terms.batch_bytes_max && count as usize <= terms.records_max)
            && !header.has_log_append_time()
            && self.has_good_times(batch, header)
    }

    fn has_good_times(&self, batch: &[u8], header: Header<'_>) -> bool {
        let times = &self.terms.times;
        let mut all = times.accepts(header.max_timestamp());
        // The header does not have the earliest.
        if all && *times.accepted.start() > 0 {
            let walked = record::for_each_time(batch, |_, time| {
                all &= times.accepts(time);
                ControlFlow::Continue(())
            });
            all &= walked.is_ok();
        }
        all
    }

    /// Returns how far it came.
    fn encode(&mut self, batch: &[u8], header: Header<'_>) -> Result<Place, Invalid> {
        let (mut reached, mut has_begun) = (end_of(header), false);
        let codec = match self.terms.codec {
            Codec::None => header.codec().unwrap_or_default(),
            wanted => wanted,
        };
        record::for_each_record(batch, |record| {
            if record.offset >= self.terms.stop_offset || (has_begun && self.is_full()) {
                reached.offset = record.offset;
                return ControlFlow::Break(());
            }
            if record.offset >= self.from {
                self.push(record, codec, reached.check);
                has_begun = true;
            }
            ControlFlow::Continue(())
        })?;
        Ok(reached)
    }

    fn push(&mut self, record: Record<'_>, codec: Codec, check: u32) {
        let Terms { times, batch_bytes_max, records_max, .. } = self.terms;
        let original = (!times.accepts(record.timestamp)).then(|| record.timestamp.to_string());
        let kept = original.as_ref().map(|text| (times::HEADER, Some(text.as_bytes())));
        let mut headers = SmallVec::<[_; 8]>::new();
        record.headers().for_each(|header| headers.push(header));
        headers.extend(kept);
        let length = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        let framed =
            headers.iter().map(|&(name, value)| FRAMING_BYTES + name.len() + length(value));
        let size =
            FRAMING_BYTES + length(record.key) + length(record.value) + framed.sum::<usize>();
        if self.draft.as_ref().is_some_and(|Draft { builder, codec: begun, .. }| {
            *begun != codec
                || builder.len() >= *records_max
                || HEADER_LEN + builder.plain_bytes() + size
                    > MERGED_BYTES_MAX.min(*batch_bytes_max)
        }) {
            self.flush();
        }
        let end = Place { offset: record.offset + 1, check };
        let new = || Draft { builder: Builder::new(codec), codec, restamped: 0, end };
        let draft = self.draft.get_or_insert_with(new);
        let timestamp = if kept.is_some() { times.stamp } else { record.timestamp };
        draft.builder.push(timestamp, record.key, record.value, &headers);
        (draft.restamped, draft.end) = (draft.restamped + usize::from(kept.is_some()), end);
    }

    fn flush(&mut self) {
        if let Some(Draft { builder, restamped, end, .. }) = self.draft.take() {
            self.add(Parcel {
                records: builder.len(),
                batch: builder.finish().into(),
                restamped,
                end,
            });
        }
    }

    fn add(&mut self, parcel: Parcel) {
        self.packed.bytes += parcel.batch.len();
        self.packed.parcels.push(parcel);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Levels, Rules, Verdict};

    type Plain = (i64, Option<Vec<u8>>, Option<Vec<u8>>, Vec<(Vec<u8>, Option<Vec<u8>>)>);

    const LATEST: i64 = 1000;

    fn terms() -> Terms {
        Terms {
            codec: Codec::None,
            batch_bytes_max: usize::MAX,
            records_max: usize::MAX,
            stop_offset: i64::MAX,
            compacted_until: i64::MAX,
            times: Times { accepted: i64::MIN..=LATEST, stamp: 777 },
            budget: usize::MAX,
        }
    }

    fn records_of(batch: &[u8]) -> Vec<(i64, Plain)> {
        let (mut all, owned) = (Vec::new(), |field: Option<&[u8]>| field.map(<[u8]>::to_vec));
        record::for_each_record(batch, |one| {
            let headers = one.headers().map(|(name, value)| (name.to_vec(), owned(value)));
            all.push((
                one.offset,
                (one.timestamp, owned(one.key), owned(one.value), headers.collect()),
            ));
            ControlFlow::Continue(())
        })
        .unwrap();
        all
    }

    /// A log of every kind of batch, its aborted transactions, and what a reader should get.
    #[derive(Default)]
    struct Log {
        batches: Vec<Vec<u8>>,
        aborted: Vec<(i64, i64, i64)>,
        expected: Vec<(i64, Plain)>,
        end: i64,
    }

    impl Log {
        fn append(&mut self, mut batch: record::Checked) -> &mut Vec<u8> {
            batch.stamp(self.end, 0);
            self.end = batch.header().next_offset();
            self.batches.push(batch.parts().concat());
            self.batches.last_mut().unwrap()
        }

        fn grow(&mut self, rng: &mut fastrand::Rng) {
            let (mut builder, kind, first) =
                (Builder::new(Codec::ALL[rng.usize(..5)]), rng.u8(..6), self.end);
            for _ in 0..rng.usize(1..8) {
                let value = vec![rng.u8(..); rng.usize(..300)];
                let headers = [(&b"h"[..], rng.bool().then_some(&b"v"[..]))];
                let (key, value) =
                    (rng.bool().then_some(&b"k"[..]), rng.bool().then_some(&value[..]));
                builder.push(rng.i64(-1..LATEST + 50), key, value, &headers[..rng.usize(..2)]);
            }
            if kind < 2 {
                builder.producer(7, 0, 0);
                builder.transactional();
            }
            let rules = Rules { log_append_time: (kind == 2).then_some(5), ..Rules::unlimited() };
            let stored = self.append(record::validate(&builder.finish(), &rules).unwrap());
            if kind == 3 {
                record::retain(&stored.clone(), Levels::default(), || rng.bool(), stored).unwrap();
            }
            let records = records_of(stored);
            match kind {
                0 => self.aborted.push((first, 7, self.end)),
                _ => self.expected.extend(records),
            }
            if let Some(&verdict) = [Verdict::Abort, Verdict::Commit].get(usize::from(kind)) {
                self.append(record::marker(7, 0, verdict, 0));
            }
        }

        fn pack(&self, from: i64, batches: usize, terms: &Terms) -> Result<Packed, Unreadable> {
            let is_read = |batch: &&Vec<u8>| Header::parse(batch).unwrap().next_offset() > from;
            let stored = self.batches.iter().filter(is_read).take(batches).flatten().collect();
            let aborted = self.aborted.iter().filter(|&&(.., marker)| marker >= from);
            pack(stored, from, Aborted::new(aborted.map(|&(first, id, _)| (first, id))), terms)
        }
    }

    #[test]
    fn whatever_the_terms_each_committed_record_goes_once_in_a_batch_that_a_broker_takes() {
        for seed in 0..200 {
            let (rng, mut log) = (&mut fastrand::Rng::with_seed(seed), Log::default());
            (0..12).for_each(|_| log.grow(rng));
            let (mut at, mut sent, mut restamped) = (0, Vec::new(), 0);
            while at < log.end {
                let terms = Terms {
                    codec: [Codec::None, Codec::Lz4][rng.usize(..2)],
                    batch_bytes_max: rng.usize(100..3000),
                    records_max: rng.usize(1..12),
                    stop_offset: at + rng.i64(1..30),
                    budget: rng.usize(1..4000),
                    ..terms()
                };
                let packed = log.pack(at, rng.usize(1..6), &terms).unwrap();
                for mut parcel in packed.parcels {
                    record::relabel(&mut parcel.batch, None);
                    let rules = Rules { timestamps: 0..=LATEST, ..Rules::unlimited() };
                    record::validate(&parcel.batch.clone().freeze(), &rules).unwrap();
                    assert!(
                        parcel.records <= terms.records_max
                            && parcel.end.offset <= terms.stop_offset
                    );
                    assert!(
                        parcel.records == 1 || parcel.batch.len() <= terms.batch_bytes_max + 64
                    );
                    sent.extend(records_of(&parcel.batch).into_iter().map(|(_, record)| record));
                    restamped += parcel.restamped;
                }
                let end = packed.end.unwrap();
                let holder = log.batches.iter().map(|batch| Header::parse(batch).unwrap());
                let holder = holder.rev().find(|header| header.base_offset() < end.offset);
                assert!(end.offset > at && holder.unwrap().crc() == end.check, "seed {seed}");
                at = end.offset;
            }
            let mut expected = Vec::from_iter(log.expected.into_iter().map(|(_, record)| record));
            for (time, .., headers) in expected.iter_mut().filter(|record| record.0 > LATEST) {
                let original = std::mem::replace(time, 777).to_string();
                headers.push((times::HEADER.into(), Some(original.into())));
                restamped -= 1;
            }
            assert_eq!((sent, restamped), (expected, 0), "seed {seed}");
        }
    }

    #[test]
    fn compressed_batches_are_untouched_unless_merging_is_asked_for_and_damage_never_goes() {
        let mut log = Log::default();
        for _ in 0..3 {
            let mut builder = Builder::new(Codec::Gzip);
            builder.push(1, None, Some(b"value"), &[]);
            log.append(record::validate(&builder.finish(), &Rules::unlimited()).unwrap());
        }
        let sent = |terms| log.pack(0, 3, &terms).unwrap().parcels.into_iter().map(|one| one.batch);
        assert_eq!(Vec::from_iter(sent(terms())), log.batches);
        let merged = Vec::from_iter(sent(Terms { codec: Codec::Zstd, ..terms() }));
        assert_eq!(
            (merged.len(), Header::parse(&merged[0]).unwrap().codec()),
            (1, Some(Codec::Zstd))
        );
        log.batches[1][HEADER_LEN] ^= 1;
        assert_eq!(log.pack(0, 3, &terms()).unwrap().end.unwrap().offset, 1);
        assert!(matches!(log.pack(1, 3, &terms()), Err(Unreadable::Checksum(1))));
    }
}
