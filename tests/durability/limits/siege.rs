//! As many connections as the defaults allow, half of them over TLS, each doing its worst.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;
use tokio_rustls::TlsConnector;
use weirlog::config::Limits;
use weirlog::record::{Builder, Codec};

use super::memory::large_join;
use super::tls::Site;
use super::{MIB, announcement, framed, framed_produce, process_figure};
use crate::common::*;

const PARTITIONS: i32 = 8;
const PRODUCERS: usize = 500;
const BATCHES_EACH: usize = 4;
/// Fills a batch to within a few bytes of the default of `max.message.bytes`.
const LARGEST_VALUE: usize = MIB - 64;
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Producer,
    /// Fetches, and never reads.
    Deaf,
    /// Announces a request of this size, sends so much of it, and then a byte now and again.
    Trickler(usize, usize),
    /// Stops in the middle of a TLS record, or of a handshake.
    HalfRecord,
    Garbage,
    /// Sends what grows when it is decoded or decompressed, or is kept by a group.
    Swelling,
    Idle,
}

/// With the well-behaved client, 10,000.
const CAST: [(Role, usize); 9] = [
    (Role::Idle, 4899),
    (Role::Producer, PRODUCERS),
    (Role::Deaf, 2000),
    (Role::Trickler(90 * MIB, 100), 1000),
    (Role::Trickler(MIB, 6000), 500),
    (Role::Trickler(MIB, 500_000), 100),
    (Role::HalfRecord, 500),
    (Role::Garbage, 400),
    (Role::Swelling, 100),
];

trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

struct Siege {
    addresses: Vec<String>,
    connector: TlsConnector,
    topic: Topic,
    /// By partition.
    largest: Vec<Vec<u8>>,
    swelling: [Vec<u8>; 2],
    noise: Vec<u8>,
    arrived: Cell<usize>,
    has_begun: Cell<bool>,
    acknowledged: Cell<usize>,
}

async fn send(stream: &mut dyn Duplex, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn call(stream: &mut dyn Duplex, request: &[u8]) -> io::Result<()> {
    send(stream, request).await?;
    let length = stream.read_u32().await?;
    tokio::io::copy(&mut stream.take(length.into()), &mut tokio::io::sink()).await.map(drop)
}

impl Siege {
    fn new(site: &Site, topic: Topic) -> Siege {
        let bomb = batch_from(Builder::new(Codec::Zstd), &[vec![0; 100 * MIB]]);
        let names = vec![MetadataRequestTopic::default(); 500_000];
        Siege {
            addresses: site.broker.addresses().into(),
            connector: site.client.clone().into(),
            largest: (0..PARTITIONS).map(|at| framed_produce(&topic, at, LARGEST_VALUE)).collect(),
            swelling: [
                framed(BY_NAME, &produce_request(&topic, &[(0, bomb)])),
                framed(1, &MetadataRequest::default().with_topics(Some(names))),
            ],
            noise: std::iter::repeat_with(|| fastrand::u8(..)).take(100_000).collect(),
            topic,
            arrived: Cell::new(0),
            has_begun: Cell::new(false),
            acknowledged: Cell::new(0),
        }
    }

    async fn connect(&self, role: Role, number: usize) -> io::Result<Box<dyn Duplex>> {
        let (socket, is_secured) =
            (TcpSocket::new_v4()?, role == Role::HalfRecord || number % 2 == 1);
        // Both ends share this machine's memory for sockets.
        socket.set_send_buffer_size(64 << 10)?;
        socket.set_recv_buffer_size(16 << 10)?;
        let tcp = socket.connect(self.addresses[usize::from(is_secured)].parse().unwrap()).await?;
        if !is_secured || (matches!(role, Role::HalfRecord | Role::Garbage) && number % 4 == 1) {
            return Ok(Box::new(tcp));
        }
        let secured = self.connector.connect("localhost".try_into().unwrap(), tcp).await?;
        Ok(if role == Role::HalfRecord {
            Box::new(secured.into_inner().0)
        } else {
            Box::new(secured)
        })
    }

    /// Comes back whenever it is thrown out.
    async fn play(self: Rc<Self>, role: Role, number: usize) {
        let (mut done, mut stream) = (0, self.connect(role, number).await);
        self.arrived.update(|count| count + 1);
        while !self.has_begun.get() {
            sleep(PAUSE).await;
        }
        loop {
            if let Ok(mut stream) = stream {
                let _ = self.act(&mut *stream, role, number, &mut done).await;
            }
            sleep(PAUSE).await;
            stream = self.connect(role, number).await;
        }
    }

    async fn act(
        &self,
        stream: &mut dyn Duplex,
        role: Role,
        number: usize,
        done: &mut usize,
    ) -> io::Result<()> {
        let partition = number / 2 % PARTITIONS as usize;
        match role {
            Role::Producer => {
                while *done < BATCHES_EACH {
                    call(stream, &self.largest[partition]).await?;
                    *done += 1;
                    self.acknowledged.update(|count| count + 1);
                }
            }
            Role::Deaf => loop {
                // From the start of the log to about its end, which is in memory.
                let end = (self.acknowledged.get() / PARTITIONS as usize) as i64;
                let offset = if number % 4 < 2 { end } else { fastrand::i64(0..=end) };
                let positions = Vec::from_iter((0..PARTITIONS).map(|at| (at, offset)));
                send(stream, &framed(BY_NAME, &fetch_request(&self.topic, &positions))).await?;
                sleep(PAUSE).await;
            },
            Role::Trickler(size, sent) => {
                send(stream, &announcement(size, sent)).await?;
                loop {
                    sleep(PAUSE).await;
                    send(stream, &[0]).await?;
                }
            }
            Role::HalfRecord => {
                let kind = if number % 4 == 1 { 22 } else { 23 };
                send(stream, &[&[kind, 3, 3, 0x40, 0], &self.noise[..16_000]].concat()).await?;
            }
            Role::Garbage => {
                send(stream, &self.noise[fastrand::usize(..self.noise.len())..]).await?
            }
            Role::Swelling if *done == 0 => {
                *done = 1;
                match self.swelling.get(number % 11) {
                    Some(request) => call(stream, request).await?,
                    None => call(stream, &framed(3, &large_join(&number.to_string()))).await?,
                }
            }
            Role::Swelling | Role::Idle => {
                call(stream, &framed(0, &ApiVersionsRequest::default())).await?
            }
        }
        while stream.read(&mut [0; 256]).await? > 0 {}
        Ok(())
    }

    /// Returns when every producer has had all its batches acknowledged.
    async fn run(self: Rc<Self>, broker: &Broker) {
        let roles = CAST.into_iter().flat_map(|(role, count)| std::iter::repeat_n(role, count));
        for (number, role) in roles.enumerate() {
            spawn_local(self.clone().play(role, number));
            while self.arrived.get() + 100 < number {
                sleep(Duration::from_millis(1)).await;
            }
        }
        sleep(PAUSE).await;
        let (connections, resident) =
            (process_figure(broker, "connections"), process_figure(broker, "resident_bytes"));
        println!("{connections} connections at rest: {} MiB resident", resident / MIB);
        assert!(
            connections > 9700,
            "only {connections} are open; is the descriptor limit below 20,000?"
        );
        self.has_begun.set(true);
        let (mut acknowledged, mut progressed) = (0, Instant::now());
        while acknowledged < PRODUCERS * BATCHES_EACH {
            sleep(PAUSE).await;
            if std::mem::replace(&mut acknowledged, self.acknowledged.get()) < acknowledged {
                progressed = Instant::now();
            }
            assert!(
                progressed.elapsed() < PATIENCE,
                "producers are stuck after {acknowledged} batches"
            );
        }
    }
}

/// Writes and reads back until `is_over`, on one connection. Returns how long each round took.
fn behave_well(mut connection: Connection, is_over: &AtomicBool) -> Vec<Duration> {
    let (topic, mut rounds) = (connection.create_topic("bystander", 1, &[]), Vec::new());
    while !is_over.load(Relaxed) {
        let (value, began) = (vec![1; [100, 16_000, 50_000][rounds.len() % 3]], Instant::now());
        let offset = connection.produce(&topic, 0, batch(&[&value]));
        let fetched = connection.fetch(&topic, 0, offset).records.unwrap_or_default();
        assert!(fetched.len() > value.len() && records_in(&fetched).len() == 1);
        rounds.push(began.elapsed());
        std::thread::sleep(Duration::from_millis(20));
    }
    rounds
}

#[test]
#[ignore = "takes minutes, 20,000 descriptors and 2 GB in TMPDIR"]
fn memory_stays_near_its_limit_and_a_well_behaved_client_is_served() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
    let (site, is_over) = (Site::start(""), AtomicBool::new(false));
    let mut connection = site.broker.connect();
    let siege = Rc::new(Siege::new(&site, connection.create_topic("siege", PARTITIONS, &[])));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut rounds = std::thread::scope(|scope| {
        let bystander = scope.spawn(|| behave_well(connection, &is_over));
        let besiege = || LocalSet::new().block_on(&runtime, siege.clone().run(&site.broker));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(besiege));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        bystander.join().unwrap()
    });
    rounds.sort();
    let (peak, limit) = (site.broker.peak_rss(), Limits::default().memory);
    println!("peak: {} MiB, {:.2} times the limit", peak / MIB, peak as f64 / limit as f64);
    println!(
        "{} rounds: median {:?}, slowest {:?}",
        rounds.len(),
        rounds[rounds.len() / 2],
        rounds.last()
    );
    let mut connection = site.broker.connect();
    let stored: i64 =
        (0..PARTITIONS).map(|at| connection.list_offset(&siege.topic, at, LATEST).offset).sum();
    assert!(stored as usize >= PRODUCERS * BATCHES_EACH, "only {stored} batches were stored");
    assert!(peak <= limit + limit / 4);
}
