//! One broker's side of a script: its own topics and groups, and the answers that it gave.

use std::fmt::Debug;

pub use bytes::Bytes;
pub use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
pub use kafka_protocol::protocol::StrBytes;
pub use uuid::Uuid;

use crate::answer::Answer;
pub use crate::common::*;

pub const TIMEOUT_MS: i32 = 30_000;

pub struct Side {
    pub version: i16,
    /// For the calls that prepare a case, whose answers are not compared.
    pub setup: Connection,
    address: String,
    prefix: String,
    /// Ids that the broker chose, each with the word that stands for it.
    aliases: Vec<(String, String)>,
    answers: Vec<Answer>,
}

impl Side {
    pub fn new(address: &str, version: i16, prefix: &str) -> Side {
        let (setup, address) = (Connection::open(address), address.to_owned());
        let (aliases, answers) = (Vec::new(), Vec::new());
        Side { version, setup, address, prefix: prefix.to_owned(), aliases, answers }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn connect(&self) -> Connection {
        Connection::open(&self.address)
    }

    pub fn name(&self, name: &str) -> TopicName {
        TopicName(text(&format!("{}{name}", self.prefix)))
    }

    pub fn group(&self, name: &str) -> GroupId {
        GroupId(self.name(name).0)
    }

    /// Tells this script's topics and groups from all others of a broker.
    pub fn is_own(&self) -> impl Fn(&str) -> bool + use<> {
        let prefix = self.prefix.clone();
        move |name| name.starts_with(&prefix)
    }

    pub fn alias(&mut self, id: impl ToString, word: &str) {
        let id = id.to_string();
        if !id.is_empty() && id != Uuid::nil().to_string() {
            self.aliases.push((id, format!("<{word}>")));
        }
    }

    /// With two partitions.
    pub fn topic(&mut self, name: &str, settings: &[(&str, &str)]) -> Topic {
        let topic = self.setup.create_topic(&self.name(name), 2, settings);
        self.alias(topic.id, name);
        topic
    }

    pub fn missing_topic(&self) -> Topic {
        Topic { name: self.name("missing"), id: Uuid::from_u128(0xbad) }
    }

    /// Asks at the script's version, unless that version cannot express the request.
    pub fn ask<R: Request<Response: Debug>>(&mut self, case: &str, request: &R) {
        self.ask_then(case, request, |_, _| ());
    }

    /// `tidy` may name the ids in the answer, and drop what belongs to others.
    pub fn ask_then<R: Request<Response: Debug>>(
        &mut self,
        case: &str,
        request: &R,
        tidy: impl FnOnce(&mut Side, &mut R::Response),
    ) -> Option<R::Response> {
        request.encode(&mut Vec::new(), self.version).ok()?;
        // A connection for each case, as a wrong request may close it.
        let mut connection = self.connect();
        connection.send(self.version, request);
        let mut response = connection.try_receive::<R>();
        if let Some(response) = &mut response {
            tidy(self, response);
        }
        self.note::<R>(case, &response);
        response
    }

    /// Adds to what is compared. `None` stands for a closed connection.
    pub fn note<R: Request>(&mut self, case: &str, answer: &impl Debug) {
        let mut pretty = format!("{answer:#?}");
        for (id, word) in &self.aliases {
            pretty = pretty.replace(id, word);
        }
        let api = ApiKey::try_from(R::KEY).unwrap();
        self.answers.push(Answer::new(api, case, &pretty.replace(&self.prefix, "")));
    }

    /// Deletes the script's topics, as Kafka may outlive the test.
    pub fn finish(mut self) -> Vec<Answer> {
        let is_own = self.is_own();
        let all = self.setup.call(12, &new!(MetadataRequest, topics = None)).topics;
        let own = all.into_iter().filter_map(|topic| topic.name).filter(|name| is_own(name));
        let request =
            new!(DeleteTopicsRequest, topic_names = own.collect(), timeout_ms = TIMEOUT_MS);
        self.setup.call(5, &request);
        self.answers
    }
}
