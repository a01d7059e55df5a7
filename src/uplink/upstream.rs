//! One session with the other cluster. It is dropped at its first failure.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::future::join_all;

use crate::client::{
    Client, ClientError, Connection, Login, Security, Tls, TlsOptions, Topic, TransactionProtocol,
    TransactionalProducer, produce_outcomes, produce_request,
};
use crate::config::Link;

/// A request that has this much takes no further batch.
const REQUEST_BYTES: usize = 1 << 20;

pub enum Sender {
    AtLeastOnce(Client),
    ExactlyOnce(TransactionalProducer),
}

pub struct Upstream {
    pub sender: Sender,
    /// Of its transactions, and of the group that keeps its positions.
    pub id: String,
    timeout: Duration,
    /// For Produce, by address.
    pipes: HashMap<String, Connection>,
}

/// A batch, with its upstream topic and partition.
pub type Consignment<'a> = (&'a Topic, i32, Bytes);
/// A connection's failure is shared by all that it left unanswered.
pub type Receipt = Result<(), Rc<ClientError>>;

/// One request's consignments, each by its topic and partition.
type Wave<'a> = BTreeMap<(&'a str, i32), usize>;

pub fn transaction_timeout(link: &Link) -> Duration {
    2 * link.timeout
}

/// The files are read for each session, so new ones need no reload.
fn security(link: &Link) -> anyhow::Result<Security> {
    let options = TlsOptions {
        authorities: link.tls_ca.as_deref(),
        identity: link.tls_cert.as_deref().zip(link.tls_key.as_deref()),
        cipher: None,
    };
    let log_in = |(user, file): (&String, &std::path::PathBuf)| {
        let password = Login::read_password(file)?;
        anyhow::Ok(Arc::new(Login { mechanism: link.sasl, user: user.clone(), password }))
    };
    Ok(Security {
        tls: link.tls.then(|| Tls::load(&options)).transpose()?,
        login: link.user.as_ref().zip(link.password_file.as_ref()).map(log_in).transpose()?,
    })
}

impl Upstream {
    /// When this returns, every earlier session with this id is fenced and its transaction over.
    /// `brokers` gains the addresses of the cluster.
    pub async fn open(
        address: &str,
        link: &Link,
        (id, own_cluster): (String, &str),
        brokers: &mut Vec<String>,
    ) -> anyhow::Result<Upstream> {
        let mut client = Client::connect(address, &security(link)?, link.timeout).await?;
        // Every cluster with transactions speaks this one.
        client.keep_to(TransactionProtocol::Original);
        client.never_resend();
        let cluster = client.cluster().await?;
        ensure!(
            cluster.cluster_id.as_deref() != Some(own_cluster),
            "{address} is this node, or a copy of its data, so records would go round for ever"
        );
        *brokers = crate::client::addresses(&cluster).collect();
        let sender = match link.exactly_once {
            false => Sender::AtLeastOnce(client),
            true => {
                let (protocol, timeout) =
                    (TransactionProtocol::Original, transaction_timeout(link));
                let started = TransactionalProducer::start(client, &id, protocol, timeout).await;
                Sender::ExactlyOnce(started.map_err(explain_start)?)
            }
        };
        Ok(Upstream { sender, id, timeout: link.timeout, pipes: HashMap::new() })
    }

    pub fn client(&mut self) -> &mut Client {
        match &mut self.sender {
            Sender::AtLeastOnce(client) => client,
            Sender::ExactlyOnce(producer) => producer.client(),
        }
    }

    /// Sends to all leaders at once, and waits for no reply before the next request. Those for one
    /// partition arrive in order.
    pub async fn produce(&mut self, all: &[Consignment<'_>]) -> Vec<Receipt> {
        let (mut receipts, mut by_leader) = (vec![Ok(()); all.len()], BTreeMap::<_, Vec<_>>::new());
        for (index, (topic, partition, _)) in all.iter().enumerate() {
            match topic.leader(*partition) {
                Ok(address) => by_leader.entry(address).or_default().push(index),
                Err(error) => receipts[index] = Err(error.into()),
            }
        }
        let mut pipes = std::mem::take(&mut self.pipes);
        let id = matches!(self.sender, Sender::ExactlyOnce(_)).then(|| self.id.clone());
        let (id, timeout, client) = (id.as_deref(), self.timeout, &*self.client());
        let calls = by_leader.iter().map(|(&address, indexes)| {
            let kept = pipes.remove(address).filter(Connection::is_fresh);
            async move {
                let (waves, mut answered) = (waves(all, indexes), HashMap::new());
                let exchange = async {
                    let mut pipe = match kept {
                        Some(pipe) => pipe,
                        None => client.open(address).await?,
                    };
                    let batches =
                        |wave: &Wave| Vec::from_iter(wave.values().map(|&at| all[at].clone()));
                    let requests =
                        waves.iter().map(|wave| produce_request(id, timeout, batches(wave)));
                    let hear = |number: usize, reply| {
                        for (topic, partition, outcome) in produce_outcomes(reply, None) {
                            let index = waves[number].get(&(topic.as_str(), partition)).copied();
                            answered.extend(index.map(|index| (index, outcome)));
                        }
                    };
                    pipe.call_all(requests, hear).await.map(|()| pipe)
                };
                (exchange.await, answered)
            }
        });
        let outcomes = join_all(calls).await;
        for ((&address, indexes), (pipe, mut answered)) in by_leader.iter().zip(outcomes) {
            let unanswered = Rc::new(match pipe {
                Err(error) => error,
                Ok(pipe) => {
                    pipes.insert(address.into(), pipe);
                    let cause = "a reply leaves out a partition that was asked for".into();
                    ClientError::Protocol { address: address.into(), cause }
                }
            });
            for &index in indexes {
                let outcome = answered.remove(&index).map(|one| one.map(drop).map_err(Rc::new));
                receipts[index] = outcome.unwrap_or_else(|| Err(unanswered.clone()));
            }
        }
        self.pipes = pipes;
        receipts
    }
}

fn explain_start(error: ClientError) -> anyhow::Error {
    use kafka_protocol::ResponseError::{CoordinatorNotAvailable, UnsupportedVersion};
    if matches!(error, ClientError::Unsupported { .. })
        || matches!(error.code(), Some(CoordinatorNotAvailable | UnsupportedVersion))
    {
        let remedy = "if it has no transactions, set delivery = \"at_least_once\"";
        return anyhow::anyhow!("{error}; {remedy}");
    }
    error.into()
}

/// A request takes one batch of each partition.
fn waves<'a>(all: &[Consignment<'a>], indexes: &[usize]) -> Vec<Wave<'a>> {
    let (mut waves, mut next) = (Vec::<(Wave, usize)>::new(), HashMap::<_, usize>::new());
    for &index in indexes {
        let (topic, partition, batch) = &all[index];
        let slot = (topic.name.as_str(), *partition);
        let number = next.entry(slot).or_default();
        *number += waves[*number..].iter().take_while(|(_, bytes)| *bytes >= REQUEST_BYTES).count();
        if *number == waves.len() {
            waves.push(Default::default());
        }
        let (wave, bytes) = &mut waves[*number];
        wave.insert(slot, index);
        (*bytes, *number) = (*bytes + batch.len(), *number + 1);
    }
    waves.into_iter().map(|(wave, _)| wave).collect()
}
