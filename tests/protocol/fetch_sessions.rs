//! Fetch sessions, in which each side sends only what changed.

use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::fetch::{partitions, waiting};
use crate::peer::*;

/// The first, the last with topic names, the first with topic ids, and the newest.
const VERSIONS: [i16; 4] = [7, 12, 13, 18];

struct Session {
    connection: Connection,
    topic: Topic,
    version: i16,
    id: i32,
    epoch: i32,
}

impl Session {
    /// Over the first `count` partitions, each from offset 0.
    fn open(peer: &Peer, topic: &Topic, count: i32, version: i16) -> Session {
        let mut connection = peer.connect();
        let positions: Vec<_> = (0..count).map(|index| (index, 0)).collect();
        let response =
            connection.call(version, &fetch_request(topic, &positions).with_session_epoch(0));
        let id = response.session_id;
        assert!(id != 0 && partitions(response).len() == positions.len());
        Session { connection, topic: topic.clone(), version, id, epoch: 1 }
    }

    /// The next request, which adds or moves the given partitions.
    fn request(&self, moved: &[(i32, i64)]) -> FetchRequest {
        let mut request = fetch_request(&self.topic, moved);
        request.topics.retain(|topic| !topic.partitions.is_empty());
        request.with_session_id(self.id).with_session_epoch(self.epoch)
    }

    fn send(&mut self, request: &FetchRequest) {
        self.connection.send(self.version, request);
        self.epoch += 1;
    }

    /// Each listed partition as "index@high-watermark values" or "index error".
    #[track_caller]
    fn receive(&mut self) -> Vec<String> {
        let response = self.connection.receive::<FetchRequest>();
        assert_eq!((error(response.error_code), response.session_id), (None, self.id));
        let mut listed: Vec<_> = partitions(response)
            .iter()
            .map(|p| match error(p.error_code) {
                Some(error) => format!("{} {error:?}", p.partition_index),
                None => format!(
                    "{}@{} {}",
                    p.partition_index,
                    p.high_watermark,
                    values(&p.records).concat()
                ),
            })
            .collect();
        listed.sort();
        listed
    }

    #[track_caller]
    fn call(&mut self, request: &FetchRequest) -> Vec<String> {
        self.send(request);
        self.receive()
    }

    #[track_caller]
    fn poll(&mut self, moved: &[(i32, i64)]) -> Vec<String> {
        self.call(&self.request(moved))
    }

    /// Sends a request that does not count as the session's next.
    fn stray(&mut self, request: &FetchRequest) -> FetchResponse {
        self.connection.call(self.version, request)
    }

    #[track_caller]
    fn assert_refuses(&mut self, request: &FetchRequest, expected: ResponseError) {
        let response = self.stray(request);
        assert_eq!(
            (error(response.error_code), response.session_id, response.responses.len()),
            (Some(expected), 0, 0)
        );
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn only_partitions_with_news_are_listed() {
    let (peer, mut c) = Peer::start();
    for version in 7..=18 {
        let topic = peer.topic(3);
        let mut session = Session::open(&peer, &topic, 3, version);
        assert_eq!(session.poll(&[]), NOTHING);
        c.produce(&topic, 1, batch(&["a"]));
        assert_eq!(session.poll(&[]), ["1@1 a"]);
        // Only the client moves a position.
        assert_eq!(session.poll(&[]), ["1@1 a"]);
        assert_eq!(session.poll(&[(1, 1)]), NOTHING);
        c.produce(&topic, 1, batch(&["b"]));
        c.produce(&topic, 2, batch(&["c"]));
        assert_eq!(session.poll(&[]), ["1@2 b", "2@1 c"]);
        assert_eq!(session.poll(&[(1, 0), (2, 1)]), ["1@2 ab"]);
    }
}

#[test]
fn records_that_the_opening_fetch_returned_come_again_until_the_client_moves() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    c.produce(&topic, 1, batch(&["a"]));
    assert_eq!(Session::open(&peer, &topic, 2, 12).poll(&[]), ["1@1 a"]);
}

#[test]
fn partitions_are_added_and_forgotten() {
    let (peer, mut c) = Peer::start();
    for version in VERSIONS {
        let topic = peer.topic(3);
        let mut session = Session::open(&peer, &topic, 2, version);
        assert_eq!(session.poll(&[(2, 0)]), ["2@0 "]);
        for partition in 0..3 {
            c.produce(&topic, partition, batch(&["a"]));
        }
        let forgotten =
            ForgottenTopic::default().with_topic(topic.name.clone()).with_topic_id(topic.id);
        let forget = |indexes: &[i32]| vec![forgotten.clone().with_partitions(indexes.to_vec())];
        let request = session.request(&[]).with_forgotten_topics_data(forget(&[0, 2, 9]));
        assert_eq!(session.call(&request), ["1@1 a"]);
        assert_eq!(session.poll(&[(0, 1), (1, 1)]), ["0@1 "]);

        // A session without partitions ends.
        let response =
            session.stray(&session.request(&[]).with_forgotten_topics_data(forget(&[0, 1])));
        assert_eq!(
            (error(response.error_code), response.session_id, response.responses.len()),
            (None, 0, 0)
        );
        session.epoch += 1;
        session.assert_refuses(&session.request(&[]), FetchSessionIdNotFound);
    }
}

#[test]
fn an_empty_request_waits_for_the_sessions_partitions() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(2);
    let mut session = Session::open(&peer, &topic, 2, 13);
    assert_eq!(session.call(&waiting(session.request(&[]), 1).with_max_wait_ms(20)), NOTHING);
    for partition in 0..2 {
        session.send(&waiting(session.request(&[]), 1));
        c.fetch(&topic, 0, 0);
        assert!(!session.connection.has_input());
        c.produce(&topic, partition, batch(&["a"]));
        assert_eq!(session.receive(), [format!("{partition}@1 a")]);
        assert_eq!(session.poll(&[(partition, 1)]), NOTHING);
    }
}

#[test]
fn a_wrong_epoch_or_id_is_refused_and_leaves_the_session_usable() {
    let (peer, _) = Peer::start();
    let topic = peer.topic(1);
    for version in VERSIONS {
        let mut session = Session::open(&peer, &topic, 1, version);
        session.poll(&[]);
        let next = waiting(session.request(&[]), 1);
        for epoch in [1, 3, -2] {
            session
                .assert_refuses(&next.clone().with_session_epoch(epoch), InvalidFetchSessionEpoch);
        }
        for id in [0, session.id ^ 0x4000_0000] {
            session.assert_refuses(&next.clone().with_session_id(id), FetchSessionIdNotFound);
        }
        assert_eq!(session.poll(&[]), NOTHING);
    }
}

#[test]
fn a_full_request_closes_the_session_that_it_names() {
    let (peer, _) = Peer::start();
    let topic = peer.topic(2);
    for (epoch, opens_another) in [(-1, false), (0, true)] {
        let mut session = Session::open(&peer, &topic, 2, 12);
        let response = session.stray(&session.request(&[(1, 0)]).with_session_epoch(epoch));
        assert_eq!((error(response.error_code), response.session_id != 0), (None, opens_another));
        assert_eq!(partitions(response).len(), 1);
        session.assert_refuses(&session.request(&[]), FetchSessionIdNotFound);
    }
}

#[test]
fn a_session_keeps_to_names_or_to_ids() {
    let (peer, _) = Peer::start();
    let topic = peer.topic(1);
    for (opened, continued) in [(12, 13), (13, 12)] {
        let mut session = Session::open(&peer, &topic, 1, opened);
        session.version = continued;
        session.assert_refuses(&session.request(&[]), FetchSessionTopicIdError);
    }
}

#[test]
fn on_another_connection_a_session_continues_or_is_not_found() {
    let (peer, _) = Peer::start();
    let mut session = Session::open(&peer, &peer.topic(1), 1, 12);
    session.connection = peer.connect();
    let response = session.stray(&session.request(&[]));
    let answer = (error(response.error_code), response.session_id);
    assert!(
        [(None, session.id), (Some(FetchSessionIdNotFound), 0)].contains(&answer),
        "{answer:?}"
    );
}

#[test]
fn partitions_take_turns_when_the_reply_is_too_small_for_all() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(4);
    let mut session = Session::open(&peer, &topic, 4, 13);
    for partition in [0, 1, 2, 3].repeat(3) {
        c.produce(&topic, partition, batch(&["a"]));
    }
    let mut moved = Vec::new();
    let mut served = Vec::new();
    for round in 0..12 {
        let listed = session.call(&session.request(&moved).with_max_bytes(1));
        // A new high watermark is news even where no record fits.
        assert_eq!(listed.len(), if round == 0 { 4 } else { 1 }, "{listed:?}");
        let with_records: Vec<_> = listed.iter().filter(|entry| entry.ends_with('a')).collect();
        let [entry] = with_records[..] else { panic!("{listed:?}") };
        let partition: i32 = entry[..1].parse().unwrap();
        served.push(partition);
        moved = vec![(partition, served.iter().filter(|&&p| p == partition).count() as i64)];
    }
    for turn in served.chunks_mut(4) {
        turn.sort();
        assert_eq!(turn, [0, 1, 2, 3]);
    }
}

#[test]
fn an_error_is_repeated_until_it_ends_and_its_end_is_news() {
    let (peer, _) = Peer::start();
    let mut session = Session::open(&peer, &peer.topic(2), 2, 12);
    assert_eq!(session.poll(&[(1, 5)]), ["1 OffsetOutOfRange"]);
    assert_eq!(session.call(&waiting(session.request(&[]), 1)), ["1 OffsetOutOfRange"]);
    assert_eq!(session.poll(&[(1, 0)]), ["1@0 "]);
    assert_eq!(session.poll(&[]), NOTHING);
}

#[test]
fn a_session_by_name_follows_a_topic_that_is_deleted_and_created_again() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut session = Session::open(&peer, &topic, 1, 12);
    c.delete_topic(&topic);
    for _ in 0..2 {
        assert_eq!(session.poll(&[]), ["0 UnknownTopicOrPartition"]);
    }
    let new = c.create_topic(&topic.name, 1, &[]);
    c.produce(&new, 0, batch(&["new"]));
    assert_eq!(session.poll(&[]), ["0@1 new"]);
}

#[test]
fn a_session_by_id_never_reads_the_topic_that_took_the_name() {
    let (peer, mut c) = Peer::start();
    let topic = peer.topic(1);
    let mut session = Session::open(&peer, &topic, 1, 13);
    // Kafka's session remembers the name, which gives other codes that clients treat alike.
    let refusals = ["0 UnknownTopicId", "0 UnknownTopicOrPartition", "0 InconsistentTopicId"];
    let mut assert_refused = || {
        let listed = session.poll(&[]).concat();
        assert!(refusals.contains(&listed.as_str()), "{listed}");
    };
    c.delete_topic(&topic);
    assert_refused();
    let new = c.create_topic(&topic.name, 1, &[]);
    c.produce(&new, 0, batch(&["new"]));
    assert_refused();
}
