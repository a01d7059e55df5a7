//! A small Kafka client for any broker or cluster.
//!
//! [`Client`] finds leaders, keeps one connection to each broker, and retries what Kafka marks as
//! retriable until its timeout. It works on whole record batches; `record` builds and reads them.

mod aborted;
mod admin;
mod assign;
mod connection;
mod error;
mod groups;
mod login;
mod member;
mod partitions;
mod retries;
mod security;
mod topics;
mod transactions;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures_util::future::join_all;
use kafka_protocol::protocol::{Request, StrBytes};

pub use aborted::Aborted;
pub use admin::{Mode, Placement, Setting, SettingChanges, Source};
pub use connection::{
    Connection, IDLE_TIME_MAX, RESPONSE_BYTES_MAX, decode_response, encode_request,
};
pub use error::ClientError;

pub use groups::{
    Committed, GroupDescription, GroupListing, MemberDescription, Offsets, check_commit,
};
pub use login::Login;
pub use member::{Member, check_heartbeat, is_rebalance};
pub use partitions::{
    Position, ProducerId, fetch_request, next_sequence, produce_outcomes, produce_request,
};
use retries::Retries;
pub use security::{Security, Tls, TlsOptions};
pub use topics::{NewTopic, Topic, addresses};
pub use transactions::{Refusals, TransactionProtocol, TransactionalProducer};

/// Longer timeouts are cut to this, which fits Kafka's 32-bit milliseconds.
const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 60 * 60);
/// Spares a link that is paid for by the byte.
const MARKERS_PAUSE: Duration = Duration::from_millis(5);

pub struct Client {
    /// Where to ask for metadata: the bootstrap address, then the brokers it named.
    seeds: Vec<String>,
    idle: HashMap<String, Connection>,
    /// The group and the transactional id that were last asked about, with their coordinators.
    coordinators: [Option<(String, String)>; 2],
    /// A request whose reply is lost is sent again.
    resends: bool,
    terms: Terms,
    /// Fetches stop before an open transaction, and name the aborted ones.
    pub reads_committed: bool,
}

/// What every connection of a client is opened with.
struct Terms {
    security: Security,
    timeout: Duration,
    protocol: TransactionProtocol,
}

impl Terms {
    async fn open(&self, address: &str) -> Result<Connection, ClientError> {
        let mut opened = Connection::open(address, &self.security, self.timeout).await?;
        opened.keep_to(self.protocol);
        Ok(opened)
    }
}

/// The numbers are FindCoordinator's key types.
#[derive(Clone, Copy, PartialEq)]
enum Coordinated {
    Group = 0,
    Transaction = 1,
}

/// What one reply says about each partition in it.
type Answers<T> = Vec<(i32, Result<T, ClientError>)>;

impl Client {
    /// Connects to `bootstrap` (`HOST:PORT`), failing at once if nothing listens there.
    /// `timeout` bounds each request, and for how long an operation is tried again.
    pub async fn connect(
        bootstrap: &str,
        security: &Security,
        timeout: Duration,
    ) -> Result<Client, ClientError> {
        let timeout = timeout.min(TIMEOUT_MAX);
        let connection = Connection::open(bootstrap, security, timeout).await?;
        Ok(Client {
            seeds: vec![bootstrap.into()],
            idle: HashMap::from([(bootstrap.into(), connection)]),
            coordinators: Default::default(),
            resends: true,
            reads_committed: false,
            terms: Terms {
                security: security.clone(),
                timeout,
                protocol: TransactionProtocol::Version2,
            },
        })
    }

    pub fn keep_to(&mut self, protocol: TransactionProtocol) {
        self.terms.protocol = protocol;
        self.idle.values_mut().for_each(|connection| connection.keep_to(protocol));
    }

    /// From now on a coordinator is asked again only after it has answered. A request that was given
    /// up may still arrive, and in the original protocol it would then act on a later transaction.
    pub fn never_resend(&mut self) {
        self.resends = false;
    }

    /// A connection of the caller's own, on this client's terms.
    pub async fn open(&self, address: &str) -> Result<Connection, ClientError> {
        self.terms.open(address).await
    }

    /// Sends one request to the broker at `address`, without retries.
    pub async fn call<R: Request>(
        &mut self,
        address: &str,
        build: impl FnOnce(i16) -> R,
    ) -> Result<R::Response, ClientError> {
        let kept = self.idle.remove(address);
        let (connection, reply) =
            call_on(kept, address, &self.terms, Duration::ZERO, build).await?;
        self.idle.insert(address.into(), connection);
        Ok(reply)
    }

    /// Sends one request to any broker. After a failure the next call tries another.
    pub async fn call_any<R: Request>(
        &mut self,
        build: impl FnOnce(i16) -> R,
    ) -> Result<R::Response, ClientError> {
        let address = self.seeds[0].clone();
        self.call(&address, build).await.inspect_err(|_| self.seeds.rotate_left(1))
    }

    /// The time for retries counts from the first failure, which may come after a long hold.
    async fn retry<T>(
        &mut self,
        attempt: impl AsyncFn(&mut Client) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let mut retries = None;
        loop {
            match attempt(self).await {
                Ok(answer) => return Ok(answer),
                Err(error) if !self.resends && error.code().is_none() => return Err(error),
                Err(error) => {
                    if !self.resends && error.awaits_markers() {
                        tokio::time::sleep(MARKERS_PAUSE).await;
                    }
                    retries
                        .get_or_insert_with(|| Retries::new(self.terms.timeout))
                        .pause_after(error)
                        .await?;
                }
            }
        }
    }

    fn timeout_ms(&self) -> i32 {
        self.terms.timeout.as_millis() as i32
    }

    /// Asks each partition's leader, all leaders at once, and asks again with fresh metadata for
    /// the partitions that failed. The result has every partition of `pending`.
    async fn call_leaders<R: Request, Ask, Answer>(
        &mut self,
        topic: &mut Topic,
        mut pending: BTreeMap<i32, Ask>,
        build: impl Fn(&Topic, &[(i32, &Ask)]) -> R,
        split: impl Fn(&Topic, R::Response) -> Result<Answers<Answer>, ClientError>,
    ) -> Result<BTreeMap<i32, Answer>, ClientError> {
        let mut done = BTreeMap::new();
        let mut retries = Retries::new(self.terms.timeout);
        loop {
            let mut failures = Vec::new();
            let mut by_leader = BTreeMap::<&str, Vec<_>>::new();
            for (&partition, ask) in &pending {
                match topic.leader(partition) {
                    Ok(address) => by_leader.entry(address).or_default().push((partition, ask)),
                    Err(error) => failures.push(error),
                }
            }
            let calls = by_leader.iter().map(|(address, asks)| {
                let request = build(topic, asks);
                call_on(self.idle.remove(*address), address, &self.terms, Duration::ZERO, |_| {
                    request
                })
            });
            for outcome in join_all(calls).await {
                let answers = outcome.and_then(|(connection, reply)| {
                    self.idle.insert(connection.address().into(), connection);
                    split(topic, reply)
                });
                for (partition, answer) in answers.unwrap_or_else(|error| vec![(-1, Err(error))]) {
                    match answer {
                        Ok(answer) => {
                            done.extend(pending.remove(&partition).map(|_| (partition, answer)));
                        }
                        Err(error) => failures.push(error),
                    }
                }
            }
            if pending.is_empty() {
                return Ok(done);
            }
            let worst = failures.into_iter().min_by_key(ClientError::is_retriable);
            let worst = worst.unwrap_or_else(|| ClientError::Protocol {
                address: self.seeds[0].clone(),
                cause: "a reply leaves out a partition that was asked for".into(),
            });
            let may_have_moved = !worst.awaits_markers();
            retries.pause_after(worst).await?;
            if may_have_moved {
                self.refresh(topic).await?;
            }
        }
    }
}

/// The connection comes back only with a reply: after a failure its state is unknown.
async fn call_on<R: Request>(
    kept: Option<Connection>,
    address: &str,
    terms: &Terms,
    hold: Duration,
    build: impl FnOnce(i16) -> R,
) -> Result<(Connection, R::Response), ClientError> {
    let mut connection = match kept.filter(Connection::is_fresh) {
        Some(connection) => connection,
        None => terms.open(address).await?,
    };
    let reply = connection.call(hold, build).await?;
    Ok((connection, reply))
}

fn text(value: &str) -> StrBytes {
    StrBytes::from_string(value.into())
}

fn address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
