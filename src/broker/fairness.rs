//! Keeps a connection that never has to wait from having its shard to itself.

use std::cell::Cell;

/// The unit of work is checking one byte of a batch.
const WORK_MAX: usize = 4 << 20;
/// A commit takes several turns of the shard, and a fast reader can send between each two.
const WORK_OF_SENDING: usize = 8;

/// The work that has been done since the shard's other tasks and its sockets last had a turn.
#[derive(Default)]
pub struct Fairness(Cell<usize>);

impl Fairness {
    pub fn count(&self, work: usize) {
        self.0.update(|sum| sum + work);
    }

    pub async fn give_way_after(&self, work: usize) {
        self.count(work);
        if self.0.get() >= WORK_MAX {
            self.0.set(0);
            super::tidy::note_turn();
            tokio::task::yield_now().await;
        }
    }

    pub fn give_way_after_sending(&self, bytes: usize) -> impl Future<Output = ()> {
        self.give_way_after(bytes * WORK_OF_SENDING)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_reader_gives_way_twice_in_a_mebibyte() {
        let fairness = Fairness::default();
        let waits = |_: &u32| fairness.give_way_after_sending(64 << 10).now_or_never().is_none();
        assert_eq!(Vec::from_iter((1..=16).filter(waits)), [8, 16]);
    }
}
