//! Record batches, in every codec.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::{Parser, Target};
use crate::record::{self, Builder, Codec, HEADER_LEN, Levels, Rules, Verdict};

pub const BATCHES: Target = Target(&[
    Parser { parse: produced, seeds: || Codec::ALL.map(|codec| batch(codec).into()).into() },
    Parser { parse: produced, seeds: || vec![raw_snappy()] },
    Parser { parse: stored, seeds: || vec![marker(), batch(Codec::None).into()] },
]);

/// Several chunks, and little enough for many runs a second.
const PLAIN_BYTES_MAX: usize = 512 << 10;

pub(super) fn batch(codec: Codec) -> Bytes {
    let mut builder = Builder::new(codec);
    builder.producer(7, 1, 0);
    builder.push(1000, Some(b"key"), Some(&b"value ".repeat(20)), &[(b"name", Some(b"text"))]);
    builder.push(900, None, None, &[(b"", None)]);
    builder.finish()
}

/// As librdkafka writes it, without xerial's framing.
fn raw_snappy() -> Vec<u8> {
    let block = snap::raw::Encoder::new().compress_vec(&batch(Codec::None)[HEADER_LEN..]);
    [&batch(Codec::Snappy)[..HEADER_LEN], &block.expect("it is small")].concat()
}

fn marker() -> Vec<u8> {
    record::marker(7, 1, Verdict::Commit, 1000).parts().concat()
}

fn sealed(bytes: &[u8]) -> Bytes {
    let mut batch = bytes.to_vec();
    if batch.len() >= HEADER_LEN {
        record::seal(&mut batch);
    }
    batch.into()
}

/// Each record's time, key, value and number of headers.
type Contents = Vec<(i64, Option<Vec<u8>>, Option<Vec<u8>>, usize)>;

fn contents(batch: &[u8]) -> Result<Contents, record::Invalid> {
    let mut all = Contents::new();
    let walked = record::for_each_record(batch, |record| {
        let (key, value) = (record.key.map(Vec::from), record.value.map(Vec::from));
        all.push((record.timestamp, key, value, record.headers().count()));
        ControlFlow::Continue(())
    });
    walked.map(|()| all)
}

/// What is accepted can be read, recompressed and compacted, and keeps its records.
fn produced(bytes: &[u8]) -> bool {
    let rules = Rules { plain_bytes_max: PLAIN_BYTES_MAX, ..Rules::unlimited() };
    let _ = record::validate(&Bytes::copy_from_slice(bytes), &rules);
    let Ok(checked) = record::validate(&sealed(bytes), &rules) else { return false };
    let (whole, mut retained) = (checked.parts().concat(), Vec::new());
    let records = contents(&whole).expect("an accepted batch can be read");
    assert_eq!(records.len(), checked.header().record_count() as usize);
    let other = Codec::ALL[bytes.len() % Codec::ALL.len()];
    let again = checked.recompress(other, Levels::default(), usize::MAX).expect("it is sound");
    assert_eq!(contents(&again.parts().concat()).as_ref(), Ok(&records));
    record::retain(&whole, Levels::default(), || true, &mut retained).expect("it is sound");
    assert_eq!(contents(&retained), Ok(records));
    true
}

/// As a segment holds them, which need not be as a producer may send them.
fn stored(bytes: &[u8]) -> bool {
    assert!(record::batches(bytes).map(<[u8]>::len).sum::<usize>() <= bytes.len());
    let batch = sealed(bytes);
    // The other parsers have the codecs, with a limit on what they expand to.
    if record::Header::parse(&batch).is_some_and(|header| header.codec() != Some(Codec::None)) {
        return false;
    }
    if let Some(verdict) = record::verdict_of(&batch)
        && let Ok(later) = record::with_delete_horizon(&batch, 5000)
    {
        assert_eq!(record::verdict_of(&later), Some(verdict));
    }
    contents(&batch).is_ok()
}
