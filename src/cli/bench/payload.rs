//! Batches made before the run, so that sending one costs a header and no pass over its records.

use std::io::Write;

use bytes::{BufMut, Bytes, BytesMut};
use crc_fast::{CrcAlgorithm, checksum_combine};

use super::workload::Workload;
use crate::client::ProducerId;
use crate::record::{self, Builder, HEADER_LEN};

/// The pool stays small enough for the client's cache.
const POOL_BYTES: u64 = 512 << 10;
const POOL_BATCHES_MAX: u64 = 16;

// Positions in a batch header. The CRC covers everything after itself.
const CRC_AT: usize = 17;
const CHECKED_FROM: usize = 21;
const TIMESTAMPS_AT: usize = 27;

/// A batch whose time, producer and sequence are filled in when it is sent.
pub struct Template {
    header: [u8; HEADER_LEN],
    pub records: Bytes,
    records_crc: u32,
    /// A CRC is linear: entry `n` is what bit `n` of the header's CRC adds to the batch's.
    crc_shift: [u32; 32],
}

impl Template {
    pub fn pool(workload: &Workload) -> Vec<Template> {
        let mut random = fastrand::Rng::with_seed(1);
        let count = (POOL_BYTES / workload.batch_bytes).clamp(1, POOL_BATCHES_MAX);
        (0..count).map(|_| Template::new(workload, &mut random)).collect()
    }

    fn new(workload: &Workload, random: &mut fastrand::Rng) -> Template {
        let mut builder = Builder::new(workload.codec);
        for _ in 0..workload.records_per_batch() {
            builder.push(0, None, Some(&value(workload.record_bytes as usize, random)), &[]);
        }
        let batch = builder.finish();
        let records = batch.slice(HEADER_LEN..);
        let shifted =
            |bit| checksum_combine(CrcAlgorithm::Crc32Iscsi, 1u64 << bit, 0, records.len() as u64);
        Template {
            header: std::array::from_fn(|at| batch[at]),
            records_crc: record::crc32c(&records),
            crc_shift: std::array::from_fn(|bit| shifted(bit) as u32),
            records,
        }
    }

    pub fn size(&self) -> usize {
        HEADER_LEN + self.records.len()
    }

    /// Appends the header that goes before `records`.
    pub fn put_header(&self, out: &mut BytesMut, now_ms: i64, producer: Option<(ProducerId, i32)>) {
        let mut header = self.header;
        let mut fields = &mut header[TIMESTAMPS_AT..];
        fields.put_i64(now_ms);
        fields.put_i64(now_ms);
        if let Some((producer, sequence)) = producer {
            fields.put_i64(producer.id);
            fields.put_i16(producer.epoch);
            fields.put_i32(sequence);
        }
        let header_crc = record::crc32c(&header[CHECKED_FROM..]);
        let crc =
            self.crc_shift.iter().enumerate().fold(self.records_crc, |crc, (bit, shift)| {
                crc ^ (shift * (header_crc >> bit & 1))
            });
        header[CRC_AT..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
        out.put_slice(&header);
    }
}

/// A sensor report of exactly `size` bytes, cut off wherever that falls.
pub fn value(size: usize, random: &mut fastrand::Rng) -> Vec<u8> {
    const METRICS: [(&str, &str); 4] =
        [("temperature", "celsius"), ("pressure", "kilopascal"), ("flow", "l/min"), ("load", "%")];
    let mut value = Vec::with_capacity(size + 128);
    // Writing to a Vec cannot fail.
    let _ = write!(
        value,
        r#"{{"time":1900000{:06},"device":"sensor-{:04}","trace":"{:011x}","readings":["#,
        random.u32(..1_000_000),
        random.u32(..10_000),
        random.u64(..1 << 44),
    );
    while value.len() < size {
        let (metric, unit) = METRICS[random.usize(..METRICS.len())];
        let level = random.f32() * 100.0;
        let _ = write!(
            value,
            r#"{{"metric":"{metric}","value":{level:.2},"unit":"{unit}","quality":"good"}},"#
        );
    }
    value.truncate(size);
    value
}

#[cfg(test)]
mod tests {
    use super::super::workload::Preset;
    use super::*;
    use crate::record::{Codec, Rules};

    #[test]
    fn a_stamped_template_is_a_valid_batch() {
        for codec in Codec::ALL {
            let template = &Template::pool(&Workload { codec, ..Preset::Stream.workload() })[1];
            for producer in [None, Some((ProducerId { id: 1 << 40, epoch: 3 }, i32::MAX))] {
                let mut batch = BytesMut::new();
                template.put_header(&mut batch, 1_900_000_000_000, producer);
                batch.put_slice(&template.records);
                let checked = record::validate(&batch.freeze(), &Rules::unlimited()).unwrap();
                assert_eq!(checked.header().max_timestamp(), 1_900_000_000_000);
                assert_eq!(checked.header().base_sequence(), producer.map_or(-1, |(_, at)| at));
            }
        }
    }

    #[test]
    fn values_compress_about_3_7_to_1_in_lz4() {
        let workload = Preset::Lz4.workload();
        let ratio = workload.batch_bytes as f64 / Template::pool(&workload)[0].size() as f64;
        assert!((3.6..3.8).contains(&ratio), "{ratio}");
    }
}
