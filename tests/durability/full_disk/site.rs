//! A broker that is about to run out of space, and all that must still work once it has.

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    DeleteTopicsRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest,
};

use super::rider::Rider;
use crate::common::*;
use crate::events;

/// How often a test may call [`Site::check_all_but_writes`].
const CHECKS_MAX: usize = 8;

pub struct Site {
    pub broker: Broker,
    pub c: Connection,
    pub riders: Vec<Rider>,
    /// For each check, small topics to delete, to cut and to expire.
    spares: Vec<[Topic; 3]>,
    /// The topics that were deleted and cut, and the groups that have committed.
    checked: Vec<([Topic; 3], GroupId)>,
}

impl Site {
    pub fn start(builder: Builder) -> Site {
        let broker = builder.shards(2).start();
        let mut c = broker.connect();
        let topic = c.create_topic("kept", 3, &[("segment.bytes", "4194304")]);
        let riders = (0..3).map(|partition| Rider::new(&mut c, &topic, partition)).collect();
        let mut spare = |name: String| {
            let topic = c.create_topic(&name, 1, &[]);
            c.produce(&topic, 0, pairs("a=1 b=1"));
            topic
        };
        let three = |n| ["deleted", "cut", "expired"].map(|kind| spare(format!("{kind}-{n}")));
        let spares = (0..CHECKS_MAX).map(three).collect();
        Site { broker, c, riders, spares, checked: Vec::new() }
    }

    /// A topic that holds at least this many bytes.
    pub fn ballast(&mut self, name: &str, bytes: usize) -> Rider {
        let topic = self.c.create_topic(name, 1, &[]);
        let mut rider = Rider::new(&mut self.c, &topic, 0);
        while rider.acknowledged_bytes < bytes {
            wait_for(|| rider.push(&mut self.c));
        }
        rider
    }

    /// Whether every producer had all its batches taken.
    pub fn push(&mut self) -> bool {
        self.riders.iter_mut().map(|rider| rider.push(&mut self.c)).filter(|&took| !took).count()
            == 0
    }

    pub fn written(&self) -> usize {
        self.riders.iter().map(|rider| rider.acknowledged_bytes).sum()
    }

    #[track_caller]
    pub fn write_until_refused(&mut self) {
        wait_for(|| !self.push());
    }

    #[track_caller]
    pub fn await_writes(&mut self) {
        let target = self.written() + (2 << 20);
        wait_for(|| self.push() && self.written() >= target);
        self.verify();
    }

    /// `meanwhile` runs while the broker is down.
    #[track_caller]
    pub fn restart(&mut self, end: fn(&mut Broker), meanwhile: impl FnOnce()) {
        end(&mut self.broker);
        meanwhile();
        self.broker.restart();
        self.c = self.broker.connect();
    }

    #[track_caller]
    pub fn delete_topic(&mut self, topic: &Topic) {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![topic.name.clone()]);
        let outcome = self.c.call(5, &request.with_timeout_ms(30_000)).responses.remove(0);
        assert_eq!(outcome.error_code, 0, "{:?}", outcome.error_message);
    }

    /// Commits for a new group, deletes a topic, deletes records and lets others expire.
    #[track_caller]
    pub fn check_all_but_writes(&mut self) {
        self.verify();
        let topics = self.spares.pop().expect("a check is left");
        let [deleted, cut, expired] = &topics;
        let group = GroupId(text(&format!("group-{}", self.spares.len())));
        for offset in 0..=20 {
            commit(&mut self.c, &self.riders[0].topic, &group, offset);
        }
        self.delete_topic(deleted);
        assert_eq!(self.c.delete_before(cut, 0, 1), 1);
        self.c.change_setting(expired, "retention.ms", "1");
        wait_for(|| self.c.log_start(expired, 0) == 2);
        self.checked.push((topics, group));
        self.verify();
    }

    /// Nothing that was acknowledged is undone: records, commits or deletions.
    #[track_caller]
    pub fn verify(&mut self) {
        let c = &mut self.c;
        self.riders.iter().for_each(|rider| rider.verify(c, 0));
        for ([deleted, cut, _], group) in &self.checked {
            assert_ne!(c.fetch(deleted, 0, 0).error_code, 0);
            assert_eq!((c.log_start(cut, 0), c.listing(cut, 1).as_str()), (1, "1:b=1"));
            let request = OffsetFetchRequest::default().with_group_id(group.clone());
            let committed = c.call(7, &request.with_topics(None));
            assert_eq!(committed.topics[0].partitions[0].committed_offset, 20);
        }
        for topic in self.spares.iter().flatten() {
            assert_eq!(c.listing(topic, 0), "0:a=1 1:b=1");
        }
        assert_eq!(events(&self.broker, "damage"), [""; 0]);
    }
}

#[track_caller]
pub fn commit(c: &mut Connection, topic: &Topic, group: &GroupId, offset: i64) {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic.name.clone())
        .with_partitions(vec![partition]);
    let request = OffsetCommitRequest::default().with_group_id(group.clone());
    let response = c.call(8, &request.with_topics(vec![topic]));
    assert_eq!(response.topics[0].partitions[0].error_code, 0, "the commit of {offset}");
}
