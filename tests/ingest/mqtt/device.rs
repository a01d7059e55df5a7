//! An MQTT client that sends exactly what a test tells it to.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::common::PATIENCE;

pub const PUBACK: u8 = 0x40;
pub const PUBREC: u8 = 0x50;
pub const PUBCOMP: u8 = 0x70;

pub trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

#[derive(Clone, Default)]
pub struct Hello {
    pub level: u8,
    pub id: String,
    pub resumes: bool,
    pub keep_alive_s: u16,
    pub login: Option<[&'static str; 2]>,
    pub properties: Vec<u8>,
    /// Its topic, its payload and its properties.
    pub will: Option<(&'static str, &'static str, Vec<u8>)>,
}

pub struct Device {
    socket: Box<dyn Socket>,
    level: u8,
    /// After its type and length.
    pub connack: Vec<u8>,
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub fn seconds(property: u8, count: u32) -> Vec<u8> {
    [&[property][..], &count.to_be_bytes()].concat()
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    let (mut out, mut length) = (Vec::new(), bytes.len());
    while length > 127 {
        out.push((length % 128) as u8 + 128);
        length /= 128;
    }
    [&out, &[length as u8][..], bytes].concat()
}

pub fn packet(first: u8, rest: &[u8]) -> Vec<u8> {
    [vec![first], counted(rest)].concat()
}

pub fn holds(bytes: &[u8], part: impl AsRef<[u8]>) -> bool {
    bytes.windows(part.as_ref().len()).any(|window| window == part.as_ref())
}

fn properties(level: u8, bytes: &[u8]) -> Vec<u8> {
    if level == 5 { counted(bytes) } else { Vec::new() }
}

/// With a clean session. Level 4 is version 3.1.1.
pub fn hello(level: u8, id: &str) -> Hello {
    Hello { level, id: id.into(), ..Hello::default() }
}

/// With a session that outlasts its connection.
pub fn lasting(level: u8, id: &str) -> Hello {
    Hello { resumes: true, properties: seconds(0x11, 3600), ..hello(level, id) }
}

impl Hello {
    pub fn packet(&self) -> Vec<u8> {
        let flags =
            [(!self.resumes, 0x02), (self.will.is_some(), 0x0c), (self.login.is_some(), 0xc0)];
        let flags = flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum();
        let mut rest =
            [&string("MQTT"), &[self.level, flags][..], &self.keep_alive_s.to_be_bytes()].concat();
        rest.extend([properties(self.level, &self.properties), string(&self.id)].concat());
        if let Some((topic, payload, own)) = &self.will {
            rest.extend([properties(self.level, own), string(topic), string(payload)].concat());
        }
        rest.extend(self.login.into_iter().flatten().flat_map(string));
        packet(0x10, &rest)
    }

    pub fn over(&self, socket: impl Socket + 'static) -> Device {
        let mut device =
            Device { socket: Box::new(socket), level: self.level, connack: Vec::new() };
        device.send(&self.packet());
        device.connack = device.expect(0x20);
        device
    }

    /// The code in its CONNACK.
    pub fn answer(&self, address: &str) -> u8 {
        self.over(tcp(address)).connack[1]
    }

    #[track_caller]
    pub fn connect(&self, address: &str) -> Device {
        let device = self.over(tcp(address));
        assert_eq!(device.connack[1], 0, "{}", device.connack.escape_ascii());
        device
    }
}

pub fn tcp(address: &str) -> TcpStream {
    let tcp = TcpStream::connect(address).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).unwrap();
    tcp.set_nodelay(true).unwrap();
    tcp
}

impl Device {
    pub fn is_resumed(&self) -> bool {
        self.connack[0] == 1
    }

    /// A broker that has gone shows at the next read.
    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes);
    }

    /// `flags` are QoS and retain, as the first byte has them.
    pub fn message(&self, flags: u8, id: u16, topic: &str, own: &[u8], payload: &str) -> Vec<u8> {
        let id = if flags & 6 == 0 { &[][..] } else { &id.to_be_bytes() };
        let own = properties(self.level, own);
        packet(0x30 | flags, &[&string(topic), id, &own, payload.as_bytes()].concat())
    }

    pub fn post(&mut self, qos: u8, id: u16, topic: &str, payload: &str) {
        self.send(&self.message(qos << 1, id, topic, &[], payload));
    }

    /// At QoS 2 it waits only for PUBREC.
    #[track_caller]
    pub fn publish(&mut self, qos: u8, id: u16, topic: &str, payload: &str) {
        self.post(qos, id, topic, payload);
        assert_eq!(self.expect([PUBACK, PUBREC][usize::from(qos) - 1]), id.to_be_bytes());
    }

    pub fn post_release(&mut self, id: u16) {
        self.send(&packet(0x62, &id.to_be_bytes()));
    }

    #[track_caller]
    pub fn release(&mut self, id: u16) {
        self.post_release(id);
        assert_eq!(self.expect(PUBCOMP), id.to_be_bytes());
    }

    #[track_caller]
    pub fn ping(&mut self) {
        self.send(&[0xc0, 0]);
        assert!(self.expect(0xd0).is_empty());
    }

    fn bytes(&mut self, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; count];
        let read = self.socket.read_exact(&mut bytes);
        assert!(!read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        read.ok().map(|()| bytes)
    }

    /// `None` once the broker has closed.
    pub fn receive(&mut self) -> Option<(u8, Vec<u8>)> {
        let head = self.bytes(2)?;
        let high = if head[1] > 127 { self.bytes(1)?[0] } else { 0 };
        Some((head[0], self.bytes(usize::from(head[1] % 128) + 128 * usize::from(high))?))
    }

    #[track_caller]
    pub fn expect(&mut self, kind: u8) -> Vec<u8> {
        let (first, rest) = self.receive().expect("the broker has closed");
        assert_eq!(first, kind, "{}", rest.escape_ascii());
        rest
    }

    /// Version 5 must be told `reason` first.
    #[track_caller]
    pub fn expect_close(mut self, reason: u8) {
        if self.level == 5 {
            let disconnect = self.expect(0xe0);
            assert_eq!(disconnect[0], reason, "{}", disconnect.escape_ascii());
        }
        assert_eq!(self.receive(), None);
    }

    /// Returns once the broker has closed too.
    pub fn leave(mut self, rest: &[u8]) {
        self.send(&packet(0xe0, rest));
        assert_eq!(self.receive(), None);
    }
}
