//! A blocking connection that sends exactly what it is told to, and reads replies strictly.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::PATIENCE;

/// A request with its header but without the length prefix.
pub fn request_frame<R: Request>(
    version: i16,
    correlation_id: i32,
    client_id: Option<&str>,
    request: &R,
) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(client_id.map(|id| StrBytes::from_string(id.to_owned())));
    let mut frame = Vec::new();
    header.encode(&mut frame, R::header_version(version)).unwrap();
    request.encode(&mut frame, version).expect("the request fits its version");
    frame
}

pub struct Connection {
    stream: TcpStream,
    next_correlation_id: i32,
    /// Correlation ids and versions of the requests that await a reply, oldest first.
    awaited: VecDeque<(i32, i16)>,
}

impl Connection {
    pub fn open(address: &str) -> Connection {
        let stream = TcpStream::connect(address).expect("the broker accepts connections");
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Connection { stream, next_correlation_id: 1, awaited: VecDeque::new() }
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>()
    }

    /// Sends without waiting. [`Connection::receive`] takes the replies in order.
    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.awaited.push_back((self.next_correlation_id, version));
        self.send_unanswered(version, request);
    }

    /// For a request that must get no reply.
    pub fn send_unanswered<R: Request>(&mut self, version: i16, request: &R) {
        self.send_frame(&request_frame(version, self.next_correlation_id, Some("tests"), request));
        self.next_correlation_id += 1;
    }

    /// The reply to the oldest request that has had none.
    #[track_caller]
    pub fn receive<R: Request>(&mut self) -> R::Response {
        self.try_receive::<R>().expect("the broker closed the connection")
    }

    /// `None` if the connection closed instead.
    #[track_caller]
    pub fn try_receive<R: Request>(&mut self) -> Option<R::Response> {
        let (correlation_id, version) = self.awaited.pop_front().expect("a request was sent");
        self.read_reply::<R>(correlation_id, version)
    }

    /// Reads a reply that must have this correlation id and not one byte to spare.
    #[track_caller]
    pub fn read_reply<R: Request>(&mut self, id: i32, version: i16) -> Option<R::Response> {
        let mut frame = self.read_frame()?;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        assert_eq!(header.expect("a reply header").correlation_id, id, "the correlation id");
        let response = R::Response::decode(&mut frame, version).expect("a well-formed reply");
        assert!(frame.is_empty(), "{} spare bytes follow the reply", frame.len());
        Some(response)
    }

    /// Sends `frame` behind its length.
    pub fn send_frame(&mut self, frame: &[u8]) {
        self.send_bytes(&[&(frame.len() as i32).to_be_bytes(), frame].concat());
    }

    /// A closed connection is no error here: the next read shows it.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        if let Err(error) = self.stream.write_all(bytes) {
            assert!(means_closed(error.kind()), "cannot send: {error}");
        }
    }

    /// The next frame without its length, or `None` if the connection closed first.
    #[track_caller]
    pub fn read_frame(&mut self) -> Option<Bytes> {
        let length = self.read_exactly(4)?;
        let length = i32::from_be_bytes(length.try_into().unwrap());
        self.read_exactly(usize::try_from(length).expect("a length")).map(Bytes::from)
    }

    #[track_caller]
    fn read_exactly(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        match self.stream.read_exact(&mut bytes) {
            Ok(()) => Some(bytes),
            Err(error) if means_closed(error.kind()) => None,
            Err(error) => panic!("neither a reply nor a close: {error}"),
        }
    }

    /// Waits for the broker's next move: true if it closes the connection, false if it replies.
    #[track_caller]
    pub fn closes(&mut self) -> bool {
        self.read_frame().is_none()
    }

    /// Whether a reply or a close has arrived. Does not wait.
    pub fn has_input(&self) -> bool {
        self.stream.set_nonblocking(true).unwrap();
        let peeked = self.stream.peek(&mut [0]);
        self.stream.set_nonblocking(false).unwrap();
        !peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Tells the broker that no more bytes will come.
    pub fn finish_sending(&mut self) {
        // This fails only if the broker has closed already.
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

fn means_closed(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}
