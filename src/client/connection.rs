//! One connection to one broker: framing, version negotiation and timeouts.

use std::io;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::client::TlsStream;

use super::security::tls_failure;
use super::{ClientError, Security, TransactionProtocol, login};

/// A reply that claims to be larger is taken for another protocol.
pub const RESPONSE_BYTES_MAX: usize = 256 << 20;
/// How a TLS alert begins.
const TLS_ALERT: [u8; 2] = [21, 3];
const CLIENT_ID: &str = "weirlog";
/// Brokers and NAT close idle connections, mostly later than this.
pub const IDLE_TIME_MAX: Duration = Duration::from_mins(4);
/// Requests that do not wait for each other are written in pieces of at least this.
const WRITE_BYTES: usize = 64 << 10;

/// Appends a whole request frame, length prefix included.
pub fn encode_request<R: Request>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    request: &R,
) -> Result<(), ClientError> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_static_str(CLIENT_ID)));
    let start = out.len();
    out.put_i32(0);
    header
        .encode(out, R::header_version(version))
        .and_then(|()| request.encode(out, version))
        .map_err(|error| ClientError::Encode(error.to_string()))?;
    let length = i32::try_from(out.len() - start - 4)
        .map_err(|_| ClientError::Encode("it is larger than 2 GiB".into()))?;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// Decodes the reply to an `R` from a frame without its length prefix.
pub fn decode_response<R: Request>(
    mut frame: Bytes,
    correlation_id: i32,
    version: i16,
) -> anyhow::Result<R::Response> {
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version))?;
    anyhow::ensure!(header.correlation_id == correlation_id, "a reply matches no request");
    R::Response::decode(&mut frame, version)
}

/// Later versions of some requests only batch groups, name topics by id, or are for brokers.
fn newest<R: Request>() -> i16 {
    match ApiKey::try_from(R::KEY) {
        Ok(ApiKey::FindCoordinator | ApiKey::AddPartitionsToTxn) => 3,
        Ok(ApiKey::InitProducerId) => 5,
        Ok(ApiKey::OffsetFetch) => 7,
        Ok(ApiKey::OffsetCommit) => 9,
        _ => R::VERSIONS.max,
    }
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

impl Stream {
    fn as_dyn(&mut self) -> &mut dyn Duplex {
        match self {
            Stream::Plain(stream) => stream,
            Stream::Tls(stream) => stream,
        }
    }
}

/// Carries one call at a time. Drop it after a failed or cancelled call.
pub struct Connection {
    stream: Stream,
    address: String,
    security: Security,
    /// When to log in again, a little before the broker ends the session.
    renewal: Option<Instant>,
    timeout: Duration,
    served: Vec<ApiVersion>,
    correlation_id: i32,
    last_used: Instant,
}

impl Connection {
    /// Connects, learns which versions the broker serves, and logs in. `limit` bounds each exchange.
    pub async fn open(
        address: &str,
        security: &Security,
        limit: Duration,
    ) -> Result<Connection, ClientError> {
        let failed = |cause| ClientError::Connect { address: address.into(), cause };
        let connect = async {
            let tcp = TcpStream::connect(address).await.map_err(failed)?;
            tcp.set_nodelay(true).map_err(failed)?;
            Ok(match &security.tls {
                Some(tls) => Stream::Tls(Box::new(Box::pin(tls.secure(address, tcp)).await?)),
                None => Stream::Plain(tcp),
            })
        };
        let late = |_| Err(failed(io::ErrorKind::TimedOut.into()));
        let mut connection = Connection {
            stream: timeout(limit, connect).await.unwrap_or_else(late)?,
            address: address.into(),
            security: security.clone(),
            renewal: None,
            timeout: limit,
            served: Vec::new(),
            correlation_id: 0,
            last_used: Instant::now(),
        };
        // Every broker answers version 0, so there is nothing to fall back from.
        let reply = connection.call_at(0, limit, &ApiVersionsRequest::default()).await?;
        ClientError::check(reply.error_code, None, || format!("list the APIs of {address}"))?;
        connection.served = reply.api_keys;
        connection.log_in().await?;
        Ok(connection)
    }

    async fn log_in(&mut self) -> Result<(), ClientError> {
        let (Some(login), began) = (self.security.login.clone(), Instant::now()) else {
            return Ok(());
        };
        let lifetime = Box::pin(login.run(self)).await?;
        self.renewal = lifetime.and_then(|lifetime| began.checked_add(lifetime / 5 * 4));
        Ok(())
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Whether others could read what it carries.
    pub(super) fn is_exposed(&self) -> bool {
        match &self.stream {
            Stream::Plain(tcp) => login::crosses_network(tcp.peer_addr().ok()),
            Stream::Tls(_) => false,
        }
    }

    pub fn is_fresh(&self) -> bool {
        self.last_used.elapsed() < IDLE_TIME_MAX
    }

    /// A broker tells the protocols of transactions apart by the versions of requests.
    pub(super) fn keep_to(&mut self, protocol: TransactionProtocol) {
        for api in self.served.iter_mut().filter(|_| protocol == TransactionProtocol::Original) {
            match ApiKey::try_from(api.api_key) {
                Ok(ApiKey::Produce) => api.max_version = api.max_version.min(11),
                Ok(ApiKey::EndTxn | ApiKey::TxnOffsetCommit) => {
                    api.max_version = api.max_version.min(4)
                }
                _ => {}
            }
        }
    }

    /// The newest version of `R` that both sides speak.
    pub fn version<R: Request>(&self) -> Result<i16, ClientError> {
        self.served
            .iter()
            .find(|api| api.api_key == R::KEY)
            .filter(|api| api.min_version <= newest::<R>() && R::VERSIONS.min <= api.max_version)
            .map(|api| api.max_version.min(newest::<R>()))
            .ok_or_else(|| ClientError::Unsupported {
                address: self.address.clone(),
                api: ApiKey::try_from(R::KEY).map_or(R::KEY.to_string(), |key| format!("{key:?}")),
            })
    }

    /// Sends the request that `build` makes for the negotiated version and awaits its reply,
    /// which the broker may hold back for `hold`.
    pub async fn call<R: Request>(
        &mut self,
        hold: Duration,
        build: impl FnOnce(i16) -> R,
    ) -> Result<R::Response, ClientError> {
        self.renew_login().await?;
        let is_untried = self.security.login.is_none() && self.correlation_id == 1;
        match self.call_now(hold, build).await {
            Err(lost @ ClientError::Disconnected { .. }) if is_untried => {
                Err(Box::pin(self.demanded_login()).await.unwrap_or(lost))
            }
            outcome => outcome,
        }
    }

    /// Sends every request without waiting for replies, and hands each reply to `hear` with its
    /// request's number. The timeout is for one reply after the other.
    pub async fn call_all<R: Request>(
        &mut self,
        requests: impl ExactSizeIterator<Item = R>,
        mut hear: impl FnMut(usize, R::Response),
    ) -> Result<(), ClientError> {
        self.renew_login().await?;
        let (version, count, before) = (self.version::<R>()?, requests.len(), self.correlation_id);
        let id = |number: usize| before.wrapping_add(number as i32).wrapping_add(1) & i32::MAX;
        (self.correlation_id, self.last_used) = (id(count), Instant::now());
        let (address, limit) = (self.address.as_str(), self.timeout);
        let (mut reader, mut writer) = tokio::io::split(self.stream.as_dyn());
        let write = async {
            let mut frames = BytesMut::new();
            for (number, request) in requests.enumerate() {
                encode_request(&mut frames, id(number), version, &request)?;
                if frames.len() >= WRITE_BYTES || number + 1 == count {
                    send(&mut writer, &frames).await.map_err(|cause| failure(address, cause))?;
                    frames.clear();
                }
            }
            Ok(())
        };
        let read = async {
            for number in 0..count {
                let reply = receive(&mut reader);
                hear(number, awaited::<R>(address, limit, (id(number), version), reply).await?);
            }
            Ok(())
        };
        tokio::try_join!(write, read).map(drop)
    }

    async fn renew_login(&mut self) -> Result<(), ClientError> {
        match self.renewal.is_some_and(|due| due <= Instant::now()) {
            true => self.log_in().await,
            false => Ok(()),
        }
    }

    async fn demanded_login(&self) -> Option<ClientError> {
        let another = Connection::open(&self.address, &self.security, self.timeout).await.ok()?;
        login::demanded(another).await
    }

    /// As [`Self::call`], whatever the state of the login.
    pub(super) async fn call_now<R: Request>(
        &mut self,
        hold: Duration,
        build: impl FnOnce(i16) -> R,
    ) -> Result<R::Response, ClientError> {
        let version = self.version::<R>()?;
        self.call_at(version, self.timeout + hold, &build(version)).await
    }

    /// Gives up the socket, still non-blocking, and its TLS session to a caller that does its own I/O.
    pub fn into_socket(
        self,
    ) -> io::Result<(std::net::TcpStream, Option<rustls::ClientConnection>)> {
        match self.stream {
            Stream::Plain(tcp) => Ok((tcp.into_std()?, None)),
            Stream::Tls(stream) => {
                let (tcp, session) = stream.into_inner();
                Ok((tcp.into_std()?, Some(session)))
            }
        }
    }

    async fn call_at<R: Request>(
        &mut self,
        version: i16,
        limit: Duration,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        self.correlation_id = self.correlation_id.wrapping_add(1) & i32::MAX;
        let mut frame = BytesMut::new();
        encode_request(&mut frame, self.correlation_id, version, request)?;
        self.last_used = Instant::now();
        let stream = self.stream.as_dyn();
        let exchange = async {
            send(stream, &frame).await?;
            receive(stream).await
        };
        awaited::<R>(&self.address, limit, (self.correlation_id, version), exchange).await
    }
}

async fn awaited<R: Request>(
    address: &str,
    limit: Duration,
    (correlation_id, version): (i32, i16),
    reply: impl Future<Output = io::Result<Bytes>>,
) -> Result<R::Response, ClientError> {
    let late = |_| ClientError::Timeout { address: address.into(), timeout: limit };
    let reply =
        timeout(limit, reply).await.map_err(late)?.map_err(|cause| failure(address, cause))?;
    decode_response::<R>(reply, correlation_id, version).map_err(|cause| ClientError::Protocol {
        address: address.into(),
        cause: cause.to_string(),
    })
}

fn failure(address: &str, cause: io::Error) -> ClientError {
    match cause.kind() {
        io::ErrorKind::InvalidData => tls_failure(address, &cause)
            .unwrap_or(ClientError::Protocol { address: address.into(), cause: cause.to_string() }),
        _ => ClientError::Disconnected { address: address.into(), cause },
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin + ?Sized), frames: &[u8]) -> io::Result<()> {
    stream.write_all(frames).await?;
    stream.flush().await
}

async fn receive(mut stream: &mut (impl AsyncRead + Unpin + ?Sized)) -> io::Result<Bytes> {
    let stream = &mut stream;
    let prefix = stream.read_u32().await?;
    let length = prefix as usize;
    if length > RESPONSE_BYTES_MAX {
        let cause = match prefix.to_be_bytes().starts_with(&TLS_ALERT) {
            true => "it speaks TLS, so pass --tls or --tls-ca".into(),
            false => format!("a reply claims to be {length} bytes long"),
        };
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    let mut reply = BytesMut::with_capacity(length).limit(length);
    while reply.has_remaining_mut() {
        if stream.read_buf(&mut reply).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(reply.into_inner().freeze())
}
