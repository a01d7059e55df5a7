//! `consume --group`.

use std::io::{BufRead, BufReader, Read};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::{Broker, wait_for, wait_for_some};
use crate::{KillOnDrop, Setup, numbers};

impl KillOnDrop {
    /// Sends Ctrl-C, and returns the output that had not been read when the process ended.
    fn interrupt(&mut self) -> String {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        let status = wait_for_some(|| self.0.try_wait().unwrap());
        let errors = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert!(status.success() && errors.is_empty(), "{status}: {errors}");
        self.0.stdout.take().map(|out| std::io::read_to_string(out).unwrap()).unwrap_or_default()
    }
}

#[track_caller]
fn assert_left_at(setup: &Setup, offset: usize) {
    let group = setup.json("group describe g");
    assert_eq!(
        (&group["state"], &group["partitions"][0]["offset"]),
        (&json!("Empty"), &json!(offset))
    );
}

#[test]
fn each_run_goes_on_where_the_last_one_stopped() {
    let setup = Setup::new(1);
    setup.produce("t", numbers(6));
    assert_eq!(setup.consume("t -g g --from 1 -n 2"), "1\n2\n");
    assert_left_at(&setup, 3);
    assert_eq!(setup.consume("t -g g --from 1"), "3\n4\n5\n");
    assert_left_at(&setup, 6);
    assert_eq!(setup.consume("t -g g"), "");
}

#[test]
fn members_share_a_topic_through_rebalances_and_print_each_record_once() {
    let setup = Setup::new(2);
    let mut written = Vec::new();
    let mut write_round = |partitions: usize, round: usize| {
        for partition in 0..partitions {
            written.push(format!("{round}-{partition}"));
            setup.produce(&format!("t -p {partition}"), written.last().unwrap());
        }
        wait_for(|| setup.column("g", "offset") == setup.column("g", "end_offset"));
    };
    let mut first = KillOnDrop(setup.spawn("consume t -g g -f"));
    setup.await_shares("g", &[2]);
    write_round(2, 0);
    let mut second = KillOnDrop(setup.spawn("consume t -g g -f"));
    setup.await_shares("g", &[1, 1]);
    write_round(2, 1);
    setup.text("topic alter t -p 3");
    setup.await_shares("g", &[1, 2]);
    write_round(3, 2);
    let mut printed = first.interrupt();
    setup.await_shares("g", &[3]);
    write_round(3, 3);
    printed += &second.interrupt();
    let mut printed: Vec<_> = printed.lines().collect();
    printed.sort();
    assert_eq!(printed, written);
}

#[test]
fn a_member_outlives_a_crash_of_the_broker() {
    let mut setup = Setup::new(1);
    setup.produce("t", "before");
    let mut member = KillOnDrop(setup.spawn("consume t -g g -f"));
    let mut screen = BufReader::new(member.0.stdout.take().unwrap()).lines();
    assert_eq!(screen.next().unwrap().unwrap(), "before");
    setup.0.kill();
    let _broker = setup.revive();
    wait_for(|| setup.run("topic list", "").status.success());
    setup.produce("t", "after");
    assert_eq!(screen.next().unwrap().unwrap(), "after");
    member.interrupt();
    assert_left_at(&setup, 2);
}

#[test]
fn a_blocked_member_keeps_its_session_and_commits_only_what_it_printed() {
    let broker = Broker::builder().config("[groups]\nmin_session_timeout = \"1s\"").start();
    let setup = Setup::on(broker, 1);
    let all = numbers(200_000);
    setup.produce("t", &all);
    let mut member = KillOnDrop(setup.spawn("consume t -g g --session-timeout 3s"));
    let members = setup.await_shares("g", &[1])["members"].clone();
    // Five heartbeats span more than a session.
    let enough =
        |api: &serde_json::Value| api["name"] == "Heartbeat" && api["requests"].as_u64() >= Some(5);
    wait_for(|| setup.0.status()["apis"].as_array().unwrap().iter().any(enough));
    assert_eq!(setup.await_shares("g", &[1])["members"], members);

    let printed = member.interrupt();
    assert!(!printed.is_empty() && printed.len() < all.len());
    assert_left_at(&setup, printed.lines().count());
    assert!(printed + &setup.consume("t -g g") == all);
}

#[test]
fn a_closed_pipe_commits_and_leaves() {
    let setup = Setup::new(1);
    setup.produce("t", numbers(200_000));
    let mut member = setup.spawn("consume t -g g -f");
    member.stdout.take().unwrap().read_exact(&mut vec![0; numbers(1000).len()]).unwrap();
    let output = member.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let offset = setup.column("g", "offset")[0].as_u64().unwrap() as usize;
    assert!((1000..200_000).contains(&offset), "{offset}");
    assert_left_at(&setup, offset);
}
