use std::io::Write;
use std::ops::ControlFlow;

use bytes::Bytes;
use fastrand::Rng;
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use super::header::{PREFIX_LEN, at, attribute, set};
use super::*;

fn batch_of(codec: Codec, value: &[u8]) -> Bytes {
    let mut builder = Builder::new(codec);
    builder.push(1000, Some(b"k"), Some(value), &[]);
    builder.push(3000, None, None, &[(b"h", None)]);
    builder.finish()
}

/// A copy with `change` made, and then the length and the CRC put right.
fn edited(batch: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut batch = batch.to_vec();
    change(&mut batch);
    let length = (batch.len() - PREFIX_LEN) as i32;
    set(&mut batch, at::LENGTH, length.to_be_bytes());
    let crc = crc32c(&batch[at::ATTRIBUTES..]);
    set(&mut batch, at::CRC, crc.to_be_bytes());
    batch.into()
}

/// A batch as another producer's `compress` would make it.
fn foreign(codec: Codec, value: &[u8], compress: impl FnOnce(&[u8]) -> Vec<u8>) -> Bytes {
    edited(&batch_of(Codec::None, value), |batch| {
        let payload = compress(&batch.split_off(HEADER_LEN));
        batch.extend(payload);
        set(batch, at::ATTRIBUTES, (codec as u16).to_be_bytes());
    })
}

fn lz4(value: &[u8], format: FrameInfo) -> Bytes {
    foreign(Codec::Lz4, value, |plain| {
        let format = format.content_size(Some(plain.len() as u64));
        let mut encoder = FrameEncoder::with_frame_info(format, Vec::new());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    })
}

fn zstd_with_window(value: &[u8], window_log: u32) -> Bytes {
    foreign(Codec::Zstd, value, |plain| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(window_log).unwrap();
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    })
}

fn raw_snappy(value: &[u8]) -> Bytes {
    foreign(Codec::Snappy, value, |plain| snap::raw::Encoder::new().compress_vec(plain).unwrap())
}

fn check(batch: &Bytes) -> Result<Checked, Invalid> {
    validate(batch, &Rules::unlimited())
}

fn assert_refused_for(batch: &Bytes, words: &str) {
    let message = check(batch).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

type Field = Option<Vec<u8>>;
type Owned = (i64, i64, Field, Field, Vec<(Vec<u8>, Field)>);

fn read_all(batch: &[u8]) -> Result<Vec<Owned>, Invalid> {
    let mut records = Vec::new();
    for_each_record(batch, |record| {
        let headers = record.headers().map(|(name, value)| (name.to_vec(), value.map(Vec::from)));
        let (key, value) = (record.key.map(Vec::from), record.value.map(Vec::from));
        records.push((record.offset, record.timestamp, key, value, headers.collect()));
        ControlFlow::Continue(())
    })
    .map(|()| records)
}

fn random_field(rng: &mut Rng, len_max: usize) -> Field {
    let (len, top) = (rng.usize(..=len_max), [1, 255][rng.usize(..2)]);
    (rng.u8(..5) > 0).then(|| (0..len).map(|_| rng.u8(..=top)).collect())
}

#[test]
fn random_records_come_back_in_every_codec() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let mut builder = Builder::new(Codec::ALL[seed as usize % 5]);
        // Chunk boundaries fall in every part of a small record, and many times in a large one.
        let (count, len_max) = [(3, 20), (12_000, 4), (200, 2000), (3, 300_000)][seed as usize % 4];
        let mut records = Vec::<Owned>::new();
        for offset in 50..50 + count {
            let time = rng.i64(..) >> rng.u8(..64);
            let (key, value) = (random_field(rng, 9), random_field(rng, len_max));
            let headers: Vec<_> =
                (0..rng.u8(..3)).map(|_| (b"h".to_vec(), random_field(rng, 5))).collect();
            let borrowed: Vec<_> =
                headers.iter().map(|(name, value)| (&name[..], value.as_deref())).collect();
            builder.push(time, key.as_deref(), value.as_deref(), &borrowed);
            records.push((offset, time, key, value, headers));
        }
        let plain_bytes = builder.plain_bytes();
        let sent = builder.finish();
        let mut checked = check(&sent).unwrap();
        assert_eq!(checked.parts().concat(), sent, "seed {seed}");
        assert_eq!(checked.plain_bytes(), plain_bytes, "seed {seed}");
        checked.stamp(50, 7);
        let stored = checked.parts().concat();
        assert!(crc_matches(&stored), "seed {seed}");
        assert_eq!(
            (checked.header().next_offset(), checked.header().leader_epoch()),
            (50 + count, 7)
        );
        assert!(read_all(&stored).unwrap() == records, "seed {seed}");
    }
}

#[test]
fn a_damaged_batch_is_refused_or_readable() {
    let rng = &mut Rng::with_seed(1);
    for codec in Codec::ALL {
        let good = batch_of(codec, &b"some value ".repeat(9));
        for len in HEADER_LEN..good.len() {
            assert!(
                check(&edited(&good, |batch| batch.truncate(len))).is_err(),
                "{codec} cut to {len}"
            );
        }
        assert!(check(&edited(&good, |batch| batch.push(0))).is_err(), "{codec}");
        for _ in 0..3000 {
            let batch = edited(&good, |batch| {
                for _ in 0..rng.u8(1..4) {
                    batch[rng.usize(..good.len())] = rng.u8(..);
                }
            });
            let read = read_all(&batch);
            assert!(check(&batch).is_err() || read.unwrap().len() == 2, "{batch:?}");
        }
        check(&good).expect("a failure leaves the thread's decoders usable");
    }
}

#[test]
fn each_fault_is_named() {
    let good = batch_of(Codec::None, b"v");
    let count = |count, last_offset_delta| Invalid::Count { count, last_offset_delta };
    for (position, byte, expected) in [
        (at::MAGIC, 1, Invalid::OldFormat(1)),
        (at::MAGIC, 3, Invalid::UnknownFormat(3)),
        (at::BASE_OFFSET + 7, 5, Invalid::BaseOffset(5)),
        (at::ATTRIBUTES + 1, 5, Invalid::UnknownCodec(5)),
        (at::ATTRIBUTES + 1, attribute::CONTROL as u8, Invalid::Control),
        (at::RECORD_COUNT + 3, 0, count(0, 1)),
        (at::LAST_OFFSET_DELTA + 3, 4, count(2, 4)),
        (at::PRODUCER_ID, 0, Invalid::Sequence(-1)),
        (HEADER_LEN, 18, Invalid::MalformedRecord { index: 0 }),
        (HEADER_LEN + 3, 2, Invalid::OffsetDelta { index: 0, delta: 1 }),
        (HEADER_LEN + 8, 1, Invalid::MalformedRecord { index: 0 }),
    ] {
        assert_eq!(check(&edited(&good, |batch| batch[position] = byte)).unwrap_err(), expected);
    }
    for len in 0..good.len() {
        assert_eq!(check(&good.slice(..len)).unwrap_err(), Invalid::Truncated { len });
    }
    let mut flipped = good.to_vec();
    flipped[HEADER_LEN + 5] ^= 1;
    assert_eq!(check(&flipped.into()).unwrap_err(), Invalid::Crc);
    let three = Bytes::from(good.repeat(3));
    assert_eq!(check(&three).unwrap_err(), Invalid::BytesAfterBatch(2 * good.len()));
    assert_eq!(batches(&three[..three.len() - 1]).collect::<Vec<_>>(), [&good, &good]);
}

#[test]
fn a_topics_rules_are_applied() {
    let batch = batch_of(Codec::Zstd, b"v");
    let (any, size) = (Rules::unlimited, batch.len());
    for (rules, expected) in [
        (Rules { zstd_allowed: false, ..any() }, Some(Invalid::ZstdNotAllowed)),
        (Rules { keys_required: true, ..any() }, Some(Invalid::MissingKey { index: 1 })),
        (Rules { batch_bytes_max: size, ..any() }, None),
        (
            Rules { batch_bytes_max: size - 1, ..any() },
            Some(Invalid::TooLarge { size, limit: size - 1 }),
        ),
        (Rules { timestamps: 1000..=3000, ..any() }, None),
        (
            Rules { timestamps: 0..=2999, ..any() },
            Some(Invalid::Timestamp { index: 1, timestamp: 3000, min: 0, max: 2999 }),
        ),
        (Rules { timestamps: 0..=1, log_append_time: Some(1), ..any() }, None),
    ] {
        assert_eq!(validate(&batch, &rules).err(), expected);
    }
}

#[test]
fn the_headers_time_is_mended_with_a_new_crc() {
    let appending = Rules { log_append_time: Some(77), ..Rules::unlimited() };
    for codec in Codec::ALL {
        let good = batch_of(codec, b"v");
        let unset = edited(&good, |batch| set(batch, at::MAX_TIMESTAMP, [0xff; 8]));
        assert_eq!(check(&unset).unwrap().parts().concat(), good);

        let stamped = Bytes::from(validate(&good, &appending).unwrap().parts().concat());
        assert!(read_all(&stamped).unwrap().iter().all(|record| record.1 == 77));
        assert_eq!(check(&stamped).unwrap().parts().concat(), good);
        assert_eq!(validate(&stamped, &appending).unwrap_err(), Invalid::LogAppendTime);
    }
}

#[test]
fn other_producers_framing_is_read() {
    let value = b"0123456789".repeat(30_000);
    let named_gzip = |plain: &[u8]| {
        let header = flate2::GzBuilder::new().filename("f").comment("c").extra([1, 2]);
        let mut encoder = header.write(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    let mut batches = vec![
        raw_snappy(&value),
        zstd_with_window(&value, 27),
        foreign(Codec::Gzip, &value, named_gzip),
        lz4(&value, FrameInfo::new().block_size(BlockSize::Max4MB).content_checksum(true)),
        lz4(&value, FrameInfo::new().block_size(BlockSize::Max64KB).block_checksums(true)),
    ];
    batches.extend([Codec::Gzip, Codec::Snappy, Codec::Zstd].map(|codec| {
        foreign(codec, &value, |plain| {
            let mut joined = Vec::new();
            plain
                .chunks(200_000)
                .for_each(|piece| plain::compress(codec, Default::default(), piece, &mut joined));
            joined
        })
    }));
    for batch in batches {
        check(&batch).unwrap();
        assert_eq!(read_all(&batch).unwrap()[0].3.as_ref(), Some(&value));
    }
    assert!(
        batch_of(Codec::Snappy, b"v")[HEADER_LEN..]
            .starts_with(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01")
    );
}

#[test]
fn lz4_that_a_consumer_would_reject_is_refused() {
    assert_refused_for(&lz4(b"v", FrameInfo::new().block_mode(BlockMode::Linked)), "linked");
    let good = lz4(b"v", FrameInfo::new().block_checksums(true).content_checksum(true));
    for (position, words) in [
        (HEADER_LEN + 14, "header does not match"),
        (good.len() - 9, "block does not match"),
        (good.len() - 1, "content does not match"),
    ] {
        assert_refused_for(&edited(&good, |batch| batch[position] ^= 1), words);
    }
}

#[test]
fn expansion_is_bounded_and_leaves_little_memory_behind() {
    let zeros = vec![0; 6 << 20];
    let mut bombs =
        Codec::ALL[1..].iter().map(|&codec| batch_of(codec, &zeros)).collect::<Vec<_>>();
    bombs.push(raw_snappy(&zeros));
    for bomb in bombs {
        let plain_bytes = check(&bomb).unwrap().plain_bytes();
        assert!(plain::kept_bytes() <= 128 << 10);
        let within =
            |limit| validate(&bomb, &Rules { plain_bytes_max: limit, ..Rules::unlimited() });
        within(plain_bytes).unwrap();
        for limit in [0, 4 << 20, plain_bytes - 1] {
            assert_eq!(within(limit).unwrap_err(), Invalid::ExpandsPastLimit { limit });
        }
    }
    assert_refused_for(
        &foreign(Codec::Snappy, b"", |_| vec![0xff, 0xff, 0xff, 0x1f, 0]),
        "claims more",
    );
    assert_refused_for(&zstd_with_window(b"v", 28), "too much memory");
    let zeros = vec![0; 20 << 20];
    assert_refused_for(&zstd_with_window(&zeros, 27), "zstd window");
    check(&zstd_with_window(&zeros, 23)).unwrap();
}

#[test]
fn codec_names_are_read_in_any_case() {
    assert_eq!("LZ4".parse(), Ok(Codec::Lz4));
    assert!("lzma".parse::<Codec>().unwrap_err().to_string().contains("\"lzma\" is not a codec"));
}
