//! An HTTP client that sends exactly the bytes that it is given.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::common::PATIENCE;

pub const JSON: &str = "Content-Type: application/json\r\n";
pub const LINES: &str = "Content-Type: application/jsonl\r\n";
pub const GZIP: &str = "Content-Encoding: gzip\r\n";

pub struct Web<S = TcpStream>(pub BufReader<S>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: Vec<u8>,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.head.contains("content-type: application/json\r\n"), "{}", self.head);
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_is(&self, status: u16, words: &str) {
        let body = String::from_utf8_lossy(&self.body);
        assert!(self.status == status && body.contains(words), "{}{body}", self.head);
    }
}

pub fn head(path: &str, headers: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: broker\r\n{headers}Content-Length: {length}\r\n\r\n")
}

pub fn basic(name: &str, password: &str) -> String {
    format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(format!("{name}:{password}")))
}

pub fn gzip(plain: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(plain.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// On a connection of its own.
pub fn post(address: &str, path: &str, headers: &str, body: impl AsRef<[u8]>) -> Reply {
    Web::open(address).post(path, headers, body)
}

impl Web {
    pub fn open(address: &str) -> Web {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Web::over(stream)
    }
}

impl<S: Read + Write> Web<S> {
    pub fn over(stream: S) -> Web<S> {
        Web(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn post(&mut self, path: &str, headers: &str, body: impl AsRef<[u8]>) -> Reply {
        self.try_post(path, headers, body).expect("a reply")
    }

    pub fn try_post(&mut self, path: &str, headers: &str, body: impl AsRef<[u8]>) -> Option<Reply> {
        let request = [head(path, headers, body.as_ref().len()).as_bytes(), body.as_ref()].concat();
        self.0.get_mut().write_all(&request).ok()?;
        self.try_reply()
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        self.try_reply().expect("a reply")
    }

    /// `None` if the connection closes first.
    pub fn try_reply(&mut self) -> Option<Reply> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let read = self.0.read_line(&mut head);
            assert!(!matches!(&read, Err(error) if error.kind() == std::io::ErrorKind::WouldBlock));
            read.ok().filter(|&length| length > 0)?;
        }
        head.make_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).ok()?;
        Some(Reply { status: head[9..12].parse().unwrap(), head, body })
    }
}
