//! A link on loopback that can be cut, or can lose chosen requests and replies.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use kafka_protocol::messages::ApiKey;

/// The connection breaks at the next request of a kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Before the broker gets it.
    Request(ApiKey),
    /// After the broker has acted on it.
    Reply(ApiKey),
    /// The same, and the link stays cut.
    ReplyAndCut(ApiKey),
}

#[derive(Default)]
struct State {
    target: Option<String>,
    fault: Option<Fault>,
    open: Vec<TcpStream>,
}

#[derive(Clone)]
pub struct Wire {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Wire {
    /// It starts cut.
    pub fn new() -> Wire {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wire =
            Wire { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let ours = wire.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let wire = ours.clone();
                thread::spawn(move || wire.serve(&client));
            }
        });
        wire
    }

    pub fn lead_to(&self, target: &str) {
        self.state.lock().unwrap().target = Some(target.into());
    }

    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.target = None;
        state.open.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }

    pub fn arm(&self, fault: Fault) {
        self.state.lock().unwrap().fault = Some(fault);
    }

    pub fn has_struck(&self) -> bool {
        self.state.lock().unwrap().fault.is_none()
    }

    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut broker = {
            let mut state = self.state.lock().unwrap();
            let Some(target) = state.target.clone() else { return Ok(()) };
            state.open.push(client.try_clone()?);
            TcpStream::connect(target).inspect_err(|_| drop(client.shutdown(Shutdown::Both)))?
        };
        client.set_nodelay(true).and(broker.set_nodelay(true))?;
        let mut relay = || -> io::Result<()> {
            loop {
                let request = frame(client)?;
                let api = ApiKey::try_from(i16::from_be_bytes([request[4], request[5]])).unwrap();
                let fault = self.state.lock().unwrap().fault;
                let fault = fault.filter(
                    |&(Fault::Request(key) | Fault::Reply(key) | Fault::ReplyAndCut(key))| {
                        key == api
                    },
                );
                let mut reply = Vec::new();
                if fault != Some(Fault::Request(api)) {
                    broker.write_all(&request)?;
                    reply = frame(&broker)?;
                }
                if fault == Some(Fault::ReplyAndCut(api)) {
                    self.cut();
                }
                if fault.is_some() {
                    self.state.lock().unwrap().fault = None;
                    return Ok(());
                }
                client.write_all(&reply)?;
            }
        };
        let _ = relay();
        client.shutdown(Shutdown::Both)
    }
}

fn frame(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let mut frame = prefix.to_vec();
    frame.resize(4 + u32::from_be_bytes(prefix) as usize, 0);
    stream.read_exact(&mut frame[4..]).map(|()| frame)
}
