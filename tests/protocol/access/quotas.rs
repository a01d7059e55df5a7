//! Clients that pass their byte rates.

use std::time::Instant;

use super::requests::quota_request;
use super::*;

const RATE: usize = 20_000;

impl Site {
    fn set_quota(&mut self, (kind, name): (&str, &str), key: &str, rate: Option<usize>) {
        let request = quota_request(kind, name, key, rate.map(|rate| rate as f64));
        assert_eq!(error(self.admin.call(1, &request).entries[0].error_code), None);
    }
}

fn throttle_ms(c: &mut Connection, topic: &Topic, bytes: usize) -> i32 {
    let reply = c.call(BY_NAME, &produce_request(topic, &[(0, batch(&[vec![b'x'; bytes]]))]));
    assert_eq!(error(reply.responses[0].partition_responses[0].error_code), None);
    reply.throttle_time_ms
}

#[test]
fn a_producer_past_its_rate_is_told_to_wait_and_is_not_heard_meanwhile() {
    let Some(mut site) = Site::own("") else { return };
    let rights = [(Operation::Write, ResourceType::Topic)];
    let (topic, user, other) = (site.topic(), site.user(&rights), site.user(&rights));
    site.set_quota(("user", &user), "producer_byte_rate", Some(RATE));
    let [mut c, mut sharer] = [(); 2].map(|()| site.log_in(&user));
    assert_eq!([&mut c, &mut sharer].map(|c| throttle_ms(c, &topic, 100)), [0, 0]);
    // A second's worth is free.
    assert!((15_000..18_100).contains(&throttle_ms(&mut c, &topic, 19 * RATE)));
    c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&["early"]))]));

    assert!(throttle_ms(&mut sharer, &topic, 1) > 0, "a user's connections share its quota");
    assert_eq!(throttle_ms(&mut site.log_in(&other), &topic, 41 * RATE), 0);
    assert!(!c.has_input());
    assert_eq!(site.admin.end_offset(&topic, 0), 5);

    site.set_quota(("user", &user), "producer_byte_rate", None);
    assert_eq!(throttle_ms(&mut site.log_in(&user), &topic, 41 * RATE), 0);
}

#[test]
fn a_producer_is_heard_again_after_its_wait() {
    let Some(mut site) = Site::own("") else { return };
    let topic = site.topic();
    site.set_quota(("client-id", "tests"), "producer_byte_rate", Some(RATE));
    for _ in 0..2 {
        wait_for(|| throttle_ms(&mut site.admin, &topic, RATE / 4) > 0);
    }
    assert!(site.admin.is_served());
}

#[test]
fn a_reader_past_its_rate_gets_nothing_on_a_new_connection_either() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user) = (site.topic(), site.user(&[(Operation::Read, ResourceType::Topic)]));
    for _ in 0..2 {
        site.admin.produce(&topic, 0, batch(&[vec![b'x'; 41 * RATE]]));
    }
    site.set_quota(("user", &user), "consumer_byte_rate", Some(RATE));
    let read = |offset| {
        let reply = site.log_in(&user).call(BY_NAME, &fetch_request(&topic, &[(0, offset)]));
        let batches = reply.responses.iter().flat_map(|topic| &topic.partitions);
        (
            reply.throttle_time_ms,
            batches.map(|partition| values(&partition.records).len()).sum::<usize>(),
        )
    };
    assert!(matches!(read(0), (20_000, 1)));
    assert!(matches!(read(1), (1.., 0)));
}

#[test]
fn a_long_debt_is_told_in_full_binds_new_connections_and_ends_with_its_quota() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user) = (site.topic(), site.user(&[(Operation::Write, ResourceType::Topic)]));
    site.set_quota(("user", &user), "producer_byte_rate", Some(100));
    let [mut first, mut second, mut leaving] = [(); 3].map(|()| site.log_in(&user));
    assert!((5_000_000..5_010_000).contains(&throttle_ms(&mut first, &topic, 500_100)));
    for c in [&mut first, &mut second, &mut leaving] {
        c.send(BY_NAME, &produce_request(&topic, &[(0, batch(&["early"]))]));
    }
    leaving.finish_sending();
    assert!(leaving.closes());
    wait_for(|| site.broker().stderr().contains("it left while far over its quota"));
    assert_eq!(site.admin.end_offset(&topic, 0), 1);

    site.set_quota(("user", &user), "producer_byte_rate", None);
    for c in [&mut first, &mut second] {
        assert_eq!(c.receive::<ProduceRequest>().responses[0].partition_responses[0].error_code, 0);
    }
    assert_eq!(site.admin.end_offset(&topic, 0), 3);
}

#[test]
fn a_wait_too_long_for_its_field_is_told_as_the_longest() {
    let Some(mut site) = Site::own("") else { return };
    let topic = site.admin.create_topic("t", 1, &[("max.message.bytes", "4000000")]);
    site.set_quota(("client-id", "tests"), "producer_byte_rate", Some(1));
    assert_eq!(throttle_ms(&mut site.admin, &topic, 3_000_000), i32::MAX);
}

#[test]
#[ignore = "takes half a minute: tests/long quotas"]
fn a_producer_that_ignores_a_long_wait_is_held_to_its_rate() {
    let Some(mut site) = Site::own("") else { return };
    let (topic, user) = (site.topic(), site.user(&[(Operation::Write, ResourceType::Topic)]));
    site.set_quota(("user", &user), "producer_byte_rate", Some(RATE));
    let ([mut old, mut new], started) = ([(); 2].map(|()| site.log_in(&user)), Instant::now());
    throttle_ms(&mut old, &topic, 27 * RATE);
    std::thread::scope(|scope| {
        for c in [&mut old, &mut new] {
            scope.spawn(|| {
                throttle_ms(c, &topic, 1);
                // A slow machine cannot fail this bound.
                assert!(started.elapsed().as_secs() >= 25);
            });
        }
    });
}
