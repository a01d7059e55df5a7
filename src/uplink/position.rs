//! Positions as upstream keeps them, and what to do where they differ from ours.
//!
//! They are the metadata of a group's offset for the upstream partition, which several of ours may
//! share: `weirlog1 TOPIC-ID PARTITION:EPOCH:OFFSET:CHECK ...`.

use std::fmt::Write;

use uuid::Uuid;

use crate::catalog::Mark;

const FORMAT: &str = "weirlog1";
/// As many as surely fit Kafka's default `offset.metadata.max.bytes`.
pub const SHARERS_MAX: usize = 64;

pub fn encode(topic: Uuid, marks: impl IntoIterator<Item = (i32, Mark)>) -> String {
    let mut text = format!("{FORMAT} {}", topic.simple());
    for (partition, Mark { epoch, offset, check, .. }) in marks {
        let _ = write!(text, " {partition}:{epoch}:{offset}:{check:x}");
    }
    text
}

/// `None` for what someone else has written, as a tool that resets offsets does.
pub fn decode(text: &str, target: i32) -> Option<(Uuid, Vec<(i32, Mark)>)> {
    let mut words = text.strip_prefix(FORMAT)?.strip_prefix(' ')?.split(' ');
    let topic = words.next()?.parse().ok()?;
    let entry = |word: &str| {
        let mut fields = word.splitn(4, ':');
        let (partition, epoch) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let offset = fields.next()?.parse().ok().filter(|&offset| offset > 0)?;
        let check = u32::from_str_radix(fields.next()?, 16).ok()?;
        Some((partition, Mark { epoch, offset, check, target, is_upstream: true }))
    };
    Some((topic, words.map(entry).collect::<Option<_>>()?))
}

/// What upstream has for a partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Theirs {
    Nothing,
    /// Positions in another topic of this name are where ours was.
    OtherTopic,
    Same,
    Other(Mark, Evidence),
}

/// What our log has before a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    SameBatch,
    OtherBatch,
    /// The batch was deleted, compacted or damaged.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// Ours stands.
    Agreed,
    /// Our last transaction committed, and we did not get to note it.
    Ahead(Mark),
    /// Upstream has lost commits, and perhaps the records too.
    Behind(Mark),
    Forgotten,
    /// It comes from records that this log does not have.
    Foreign,
}

pub fn are_same(a: Mark, b: Mark) -> bool {
    (a.epoch, a.offset, a.check) == (b.epoch, b.offset, b.check)
}

/// A later position is taken only if our log bears it out, so no record is ever skipped.
pub fn compare(ours: Option<Mark>, theirs: Theirs) -> Finding {
    let was_told = ours.is_some_and(|ours| ours.is_upstream);
    // A loss moves ours into the present epoch, though it may still be short of theirs.
    let is_ahead = |mark: Mark, evidence| {
        ours.is_none_or(|ours| {
            (mark.epoch, mark.offset) > (ours.epoch, ours.offset)
                || (evidence == Evidence::SameBatch && mark.offset > ours.offset)
        })
    };
    match theirs {
        Theirs::Same => Finding::Agreed,
        Theirs::Other(mark, evidence) if is_ahead(mark, evidence) => match evidence {
            Evidence::SameBatch => Finding::Ahead(mark),
            Evidence::OtherBatch => Finding::Foreign,
            Evidence::Gone => Finding::Agreed,
        },
        _ if !was_told => Finding::Agreed,
        Theirs::Other(mark, Evidence::SameBatch | Evidence::Gone) => Finding::Behind(mark),
        Theirs::Nothing => Finding::Forgotten,
        Theirs::OtherTopic | Theirs::Other(_, Evidence::OtherBatch) => Finding::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use super::Evidence::*;
    use super::*;

    fn at(epoch: i32, offset: i64) -> Mark {
        Mark { epoch, offset, check: u32::MAX, target: 3, is_upstream: true }
    }

    #[test]
    fn the_longest_list_fits_and_reads_back() {
        let marks = vec![(i32::MAX, at(i32::MAX, i64::MAX)); SHARERS_MAX];
        let text = encode(Uuid::max(), marks.clone());
        assert!(text.len() <= 4096);
        assert_eq!(decode(&text, 3), Some((Uuid::max(), marks)));
        assert_eq!([decode("", 0), decode(&format!("{text} 1:2"), 0)], [None, None]);
    }

    #[test]
    fn only_a_later_position_that_the_log_bears_out_is_taken() {
        let (ours, untold) = (at(1, 50), Mark { is_upstream: false, ..at(1, 50) });
        for (ours, theirs, expected) in [
            (Some(ours), Theirs::Other(at(1, 80), SameBatch), Finding::Ahead(at(1, 80))),
            (Some(ours), Theirs::Other(at(2, 40), SameBatch), Finding::Ahead(at(2, 40))),
            (None, Theirs::Other(at(0, 9), SameBatch), Finding::Ahead(at(0, 9))),
            (Some(ours), Theirs::Other(at(1, 80), OtherBatch), Finding::Foreign),
            (None, Theirs::Other(at(0, 9), OtherBatch), Finding::Foreign),
            (Some(ours), Theirs::Other(at(1, 80), Gone), Finding::Agreed),
            (Some(ours), Theirs::Other(at(1, 20), Gone), Finding::Behind(at(1, 20))),
            (Some(untold), Theirs::Other(at(0, 80), SameBatch), Finding::Ahead(at(0, 80))),
            (Some(untold), Theirs::Other(at(0, 80), OtherBatch), Finding::Agreed),
            (Some(ours), Theirs::Other(at(1, 20), SameBatch), Finding::Behind(at(1, 20))),
            (Some(untold), Theirs::Other(at(1, 20), SameBatch), Finding::Agreed),
            (Some(ours), Theirs::Nothing, Finding::Forgotten),
            (Some(ours), Theirs::OtherTopic, Finding::Foreign),
            (None, Theirs::OtherTopic, Finding::Agreed),
        ] {
            assert_eq!(compare(ours, theirs), expected, "{ours:?} and {theirs:?}");
        }
    }
}
