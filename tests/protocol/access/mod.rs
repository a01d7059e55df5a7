//! Logins, rights and quotas.
//!
//! Against Kafka these also need `WEIRLOG_TEST_KAFKA_SASL=USER:PASSWORD@HOST:PORT`: its SASL listener, and
//! an account for PLAIN. docs/compatibility.md has its settings.

mod admin;
mod hidden;
mod listeners;
mod logins;
mod quotas;
mod requests;
mod rights;
mod sessions;

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use kafka_protocol::messages::alter_user_scram_credentials_request::*;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;
use uuid::Uuid;
use weirlog::auth::{Operation, ResourceType};
use weirlog::wire::scram::{self, Hash};

use crate::peer::*;

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
const ITERATIONS: u32 = 4096;
const SALT: &[u8] = b"pepper";
// Kafka's codes in ACLs and filters.
const ANY: i8 = 1;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const DENY: i8 = 2;
const ALLOW: i8 = 3;

/// Of every user. It is hashed once.
static PASSWORD: LazyLock<String> = LazyLock::new(|| Uuid::new_v4().to_string());
static SALTED: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    Hash::ALL.map(|hash| hash.salted_password(PASSWORD.as_bytes(), SALT, ITERATIONS))
});

/// A broker with one listener that is open to all and one that needs SASL.
struct Site {
    broker: Option<Broker>,
    /// On the open listener.
    admin: Connection,
    sasl_address: String,
    /// Of all its users, topics, groups and transactional ids.
    prefix: String,
    names: usize,
    /// Kafka keeps these apart from its SCRAM users.
    plain_account: Option<(String, String)>,
}

fn listeners(mechanisms: &[&str]) -> String {
    let listener = |host| format!("[[listener]]\naddress = \"{host}:0\"\n");
    format!("{}{}sasl = {mechanisms:?}\n", listener("127.0.0.1"), listener("127.0.0.2"))
}

impl Site {
    /// `config` is for weirlog. `None` if the tests run against a Kafka without SASL.
    fn start(config: &str) -> Option<Site> {
        let Some(address) = kafka_address() else { return Site::own(config) };
        let sasl = std::env::var("WEIRLOG_TEST_KAFKA_SASL").ok()?;
        let (account, sasl_address) = sasl.rsplit_once('@').expect("USER:PASSWORD@HOST:PORT");
        let account = account.split_once(':').map(|(user, word)| (user.into(), word.into()));
        warm_up(&address);
        let mut site = Site::at(&address, sasl_address);
        site.plain_account = account;
        Some(site)
    }

    /// `None` when the tests run against Kafka.
    fn own(config: &str) -> Option<Site> {
        kafka_address().is_none().then(|| {
            let config = format!("{config}\n{}", listeners(&MECHANISMS));
            let broker = Broker::builder().shards(2).own_listeners().config(config).start();
            let mut site = Site::at(broker.address(), &broker.addresses()[1]);
            site.broker = Some(broker);
            site
        })
    }

    fn at(address: &str, sasl_address: &str) -> Site {
        Site {
            broker: None,
            admin: Connection::open(address),
            sasl_address: sasl_address.into(),
            prefix: format!("access-{}-", Uuid::new_v4().simple()),
            names: 0,
            plain_account: None,
        }
    }

    fn broker(&mut self) -> &mut Broker {
        self.broker.as_mut().expect("it is a weirlog")
    }

    fn kill_and_restart(&mut self) {
        let broker = self.broker();
        broker.kill();
        broker.restart();
        (self.admin, self.sasl_address) = (broker.connect(), broker.addresses()[1].clone());
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("{}{:05}", self.prefix, self.names)
    }

    fn topic(&mut self) -> Topic {
        let name = self.name();
        self.admin.create_topic(&name, 1, &[])
    }

    fn connect(&self) -> Connection {
        Connection::open(&self.sasl_address)
    }

    /// A new user with these rights on all that is the site's.
    fn user(&mut self, rights: &[(Operation, ResourceType)]) -> String {
        let name = self.name();
        self.grant(rights.iter().map(|&right| acl(&name, right, &self.prefix, PREFIXED)).collect());
        for hash in Hash::ALL {
            let request =
                new!(AlterUserScramCredentialsRequest, upsertions = vec![upsertion(&name, hash)]);
            assert_eq!(error(self.admin.call(0, &request).results[0].error_code), None);
        }
        // Kafka answers before its brokers know.
        wait_for(|| self.admin.credentials(&name).len() == 2);
        name
    }

    fn log_in(&self, user: &str) -> Connection {
        wait_for_some(|| {
            let mut c = self.connect();
            c.log_in(NEWEST, "SCRAM-SHA-256", (user, &PASSWORD)).ok().map(|_| c)
        })
    }

    /// Returns once they are in force.
    fn grant(&mut self, acls: Vec<AclCreation>) {
        let last = acls.last().map(exactly);
        let results = self.admin.call(3, &new!(CreateAclsRequest, creations = acls)).results;
        assert!(results.iter().all(|result| result.error_code == 0), "{results:?}");
        wait_for(|| last.iter().all(|filter| !self.admin.acls(filter).is_empty()));
    }

    fn revoke(&mut self, acl: &AclCreation) {
        self.admin.call(3, &new!(DeleteAclsRequest, filters = vec![exactly(acl)]));
        wait_for(|| self.admin.acls(&exactly(acl)).is_empty());
    }

    fn delete_credential(&mut self, user: &str, hash: Hash) {
        let deletion = new!(ScramCredentialDeletion, name = text(user), mechanism = hash as i8 + 1);
        let request = new!(AlterUserScramCredentialsRequest, deletions = vec![deletion]);
        assert_eq!(error(self.admin.call(0, &request).results[0].error_code), None);
    }
}

impl Drop for Site {
    /// Kafka outlives the test, and topics are what weighs on it.
    fn drop(&mut self) {
        if self.broker.is_none() && !std::thread::panicking() {
            let all = self.admin.call(12, &new!(MetadataRequest, topics = None)).topics;
            let own = all.into_iter().filter_map(|topic| topic.name);
            let own = own.filter(|name| name.starts_with(&self.prefix));
            self.admin.call(5, &delete_request(own.collect()));
        }
    }
}

fn acl(user: &str, right: (Operation, ResourceType), name: &str, pattern: i8) -> AclCreation {
    let is_cluster = right.1 == ResourceType::Cluster;
    new!(
        AclCreation,
        resource_type = right.1 as i8,
        resource_name = text(if is_cluster { "kafka-cluster" } else { name }),
        resource_pattern_type = if is_cluster { LITERAL } else { pattern },
        principal = text(&format!("User:{user}")),
        host = text("*"),
        operation = right.0 as i8,
        permission_type = ALLOW,
    )
}

fn everything() -> DeleteAclsFilter {
    new!(
        DeleteAclsFilter,
        resource_type_filter = ANY,
        resource_name_filter = None,
        pattern_type_filter = ANY,
        principal_filter = None,
        host_filter = None,
        operation = ANY,
        permission_type = ANY,
    )
}

fn exactly(acl: &AclCreation) -> DeleteAclsFilter {
    new!(
        DeleteAclsFilter,
        resource_type_filter = acl.resource_type,
        resource_name_filter = Some(acl.resource_name.clone()),
        pattern_type_filter = acl.resource_pattern_type,
        principal_filter = Some(acl.principal.clone()),
        host_filter = Some(acl.host.clone()),
        operation = acl.operation,
        permission_type = acl.permission_type,
    )
}

fn upsertion(user: &str, hash: Hash) -> ScramCredentialUpsertion {
    new!(
        ScramCredentialUpsertion,
        name = text(user),
        mechanism = hash as i8 + 1,
        iterations = ITERATIONS as i32,
        salt = SALT.into(),
        salted_password = SALTED[hash as usize].clone().into(),
    )
}

/// How SASL messages travel.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Carrier {
    /// After version 0 of the handshake.
    Bare,
    /// In SaslAuthenticate of this version.
    Wrapped(i16),
}

const NEWEST: Carrier = Carrier::Wrapped(2);
const CARRIERS: [Carrier; 4] = [Carrier::Bare, Carrier::Wrapped(0), Carrier::Wrapped(1), NEWEST];

#[derive(Debug, PartialEq)]
enum Failure {
    Closed,
    /// With the broker's words.
    Refused(ResponseError, String),
}

impl Connection {
    /// The names of the resources, once for each ACL, in order.
    fn acls(&mut self, filter: &DeleteAclsFilter) -> Vec<String> {
        let found = self.call(3, &describe_acls_request(filter));
        assert_eq!(error(found.error_code), None);
        let each = found
            .resources
            .iter()
            .flat_map(|on| on.acls.iter().map(|_| on.resource_name.to_string()));
        sorted(each)
    }

    /// Each mechanism's code, and its iterations.
    fn credentials(&mut self, user: &str) -> Vec<(i8, i32)> {
        let user = new!(describe_user_scram_credentials_request::UserName, name = text(user));
        let found =
            self.call(0, &new!(DescribeUserScramCredentialsRequest, users = Some(vec![user])));
        sorted(found.results[0].credential_infos.iter().map(|one| (one.mechanism, one.iterations)))
    }

    fn shake_hands(&mut self, carrier: Carrier, mechanism: &str) -> Result<(), Failure> {
        let request = new!(SaslHandshakeRequest, mechanism = text(mechanism));
        self.send((carrier != Carrier::Bare).into(), &request);
        let reply = self.try_receive::<SaslHandshakeRequest>().ok_or(Failure::Closed)?;
        error(reply.error_code).map_or(Ok(()), |error| Err(Failure::Refused(error, String::new())))
    }

    /// Returns the broker's message, and the lifetime of the session in milliseconds.
    fn say(&mut self, carrier: Carrier, message: &str) -> Result<(String, i64), Failure> {
        let words = |bytes: Bytes| String::from_utf8(bytes.into()).unwrap();
        let Carrier::Wrapped(version) = carrier else {
            self.send_frame(message.as_bytes());
            return self.read_frame().map(|frame| (words(frame), 0)).ok_or(Failure::Closed);
        };
        self.send(version, &new!(SaslAuthenticateRequest, auth_bytes = message.to_owned().into()));
        let reply = self.try_receive::<SaslAuthenticateRequest>().ok_or(Failure::Closed)?;
        match error(reply.error_code) {
            None => Ok((words(reply.auth_bytes), reply.session_lifetime_ms)),
            Some(error) => {
                Err(Failure::Refused(error, reply.error_message.unwrap_or_default().to_string()))
            }
        }
    }

    /// Returns the lifetime of the session in milliseconds.
    fn log_in(
        &mut self,
        carrier: Carrier,
        mechanism: &str,
        (user, password): (&str, &str),
    ) -> Result<i64, Failure> {
        self.shake_hands(carrier, mechanism)?;
        let hash = match mechanism {
            "SCRAM-SHA-256" => Hash::Sha256,
            "SCRAM-SHA-512" => Hash::Sha512,
            _ => {
                let (reply, lifetime_ms) = self.say(carrier, &format!("\0{user}\0{password}"))?;
                assert_eq!(reply, "", "PLAIN has no last word");
                return Ok(lifetime_ms);
            }
        };
        let first = format!("n={},r={}", scram::escape_name(user), Uuid::new_v4().simple());
        let (challenge, _) = self.say(carrier, &format!("n,,{first}"))?;
        // A wrong proof is as wrong with any salt.
        let salted =
            if password == *PASSWORD { SALTED[hash as usize].clone() } else { password.into() };
        let signed = format!("c=biws,{}", challenge.split(',').next().unwrap());
        let (transcript, key) = (format!("{first},{challenge},{signed}"), hash.client_key(&salted));
        let proof = BASE64_STANDARD.encode(hash.mask(&key, &hash.digest(&key), &transcript));
        let (last, lifetime_ms) = self.say(carrier, &format!("{signed},p={proof}"))?;
        let signature = hash.hmac(&hash.server_key(&salted), transcript.as_bytes());
        assert_eq!(last, format!("v={}", BASE64_STANDARD.encode(signature)));
        Ok(lifetime_ms)
    }

    /// Whether a request is answered. If not, the connection has closed.
    fn is_served(&mut self) -> bool {
        self.send(12, &metadata_request(&[]));
        self.try_receive::<MetadataRequest>().is_some()
    }
}

fn describe_acls_request(filter: &DeleteAclsFilter) -> DescribeAclsRequest {
    new!(
        DescribeAclsRequest,
        resource_type_filter = filter.resource_type_filter,
        resource_name_filter = filter.resource_name_filter.clone(),
        pattern_type_filter = filter.pattern_type_filter,
        principal_filter = filter.principal_filter.clone(),
        host_filter = filter.host_filter.clone(),
        operation = filter.operation,
        permission_type = filter.permission_type,
    )
}
