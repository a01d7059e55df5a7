//! Plain directories that stand in for a node's disks.

use std::fs;
use std::path::PathBuf;

use kafka_protocol::messages::CreateTopicsRequest;
use serde_json::Value;
use tempfile::TempDir;

use super::{Broker, Builder, Topic, batch, new_topic, wait_for};

/// Each is named by a letter.
pub struct Disks(TempDir);

impl Disks {
    pub fn new() -> Disks {
        Disks(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn text(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().into()
    }

    /// `more` goes on in `[storage]`.
    pub fn config(&self, letters: &str, more: &str) -> String {
        let dirs = Vec::from_iter(letters.chars().map(|letter| self.text(&letter.to_string())));
        format!("[storage]\ndirs = {dirs:?}\n{more}")
    }

    pub fn broker(&self, letters: &str, more: &str) -> Builder {
        Broker::builder().own_dirs().shards(2).config(self.config(letters, more))
    }

    /// Leaves an empty directory. No broker may be using it.
    pub fn unmount(&self, name: &str) {
        fs::rename(self.path(name), self.path(&format!("{name}.away"))).unwrap();
        fs::create_dir(self.path(name)).unwrap();
    }

    /// Fails if anything was made in the empty directory.
    pub fn mount(&self, name: &str) {
        fs::rename(self.path(&format!("{name}.away")), self.path(name)).unwrap();
    }

    pub fn log_dir(&self, name: &str, topic: &Topic, partition: i32) -> PathBuf {
        self.path(name).join(format!("logs/{}-{partition}", topic.id.simple()))
    }

    /// Flips a bit in the first batch of partition 0.
    pub fn damage(&self, name: &str, topic: &Topic) {
        let path = self.log_dir(name, topic, 0).join("00000000000000000000.log");
        let mut bytes = fs::read(&path).unwrap();
        bytes[100] ^= 1;
        fs::write(path, bytes).unwrap();
    }
}

/// The last part of a directory in JSON.
pub fn letter(path: &Value) -> &str {
    path.as_str().unwrap().rsplit('/').next().unwrap()
}

impl Broker {
    /// A topic that names no replication factor, with `batches` of one record of 10 kB in each partition.
    pub fn fill(
        &self,
        name: &str,
        partitions: i32,
        batches: usize,
        settings: &[(&str, &str)],
    ) -> Topic {
        let (mut c, records) = (self.connect(), batch(&[[7; 10_000]]));
        let new = new_topic(name, partitions, settings).with_replication_factor(-1);
        let created =
            c.call(7, &CreateTopicsRequest::default().with_topics(vec![new])).topics.remove(0);
        assert_eq!(created.error_code, 0, "{:?}", created.error_message);
        let topic = Topic { id: created.topic_id, ..Topic::named(name) };
        for partition in 0..partitions {
            (0..batches).for_each(|_| _ = c.produce(&topic, partition, records.clone()));
        }
        topic
    }

    pub fn reload_with(&self, config: String) -> Result<String, String> {
        // In one step, since the broker watches it.
        let draft = self.config_path().with_extension("draft");
        fs::write(&draft, config).unwrap();
        fs::rename(draft, self.config_path()).unwrap();
        self.run(&["reload"])
    }

    /// `weirlog disk WORDS`.
    pub fn disk(&self, words: &str) -> Result<String, String> {
        self.run(&Vec::from_iter(["disk"].into_iter().chain(words.split(' '))))
    }

    #[track_caller]
    pub fn disk_json(&self, words: &str) -> Value {
        serde_json::from_str(&self.disk(&format!("{words} --json")).unwrap()).unwrap()
    }

    /// Such as `a:online b:missing`.
    pub fn disk_states(&self) -> String {
        states(&self.disk_json("list"), "path")
    }

    /// For each partition of the topic, such as `a:in_sync b:out`. Any one that is in sync may lead.
    pub fn copies(&self, topic: &str) -> Vec<String> {
        let status = self.status();
        let partitions = status["partitions"].as_array().unwrap().iter();
        partitions
            .filter(|one| one["topic"] == topic)
            .map(|one| {
                let copies = states(&one["copies"], "disk");
                assert_eq!(copies.matches("leader").count(), usize::from(one["offline"] == false));
                copies.replace("leader", "in_sync")
            })
            .collect()
    }

    #[track_caller]
    pub fn await_copies(&self, topic: &str, expected: &[&str]) {
        wait_for(|| self.copies(topic) == expected);
    }
}

fn states(items: &Value, place: &str) -> String {
    let state =
        |item: &Value| format!("{}:{}", letter(&item[place]), item["state"].as_str().unwrap());
    Vec::from_iter(items.as_array().unwrap().iter().map(state)).join(" ")
}
