//! From a client's CONNECT to its CONNACK: its login, its will and its session.

use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use super::connection::{Connection, IN_FLIGHT_MAX};
use super::ending::Takeover;
use super::packet::{self, Connect, PACKET_BYTES_MAX, Version, property};
use super::publish::ALIASES_MAX;
use super::reason::{Reason, Refusal};
use super::reply::{Replies, Terms};
use super::will::Will;
use super::{End, Packets};
use crate::auth::NAME_BYTES_MAX;
use crate::broker::{Broker, Joined, Reservation, SessionError};
use crate::door::{Frames, LOGIN_TOO_SLOW, Patience, Stream};
use crate::ingest::Sender;

/// How long a client waits for its last connection to store its messages and its will.
const TAKE_OVER_TIME_MAX: Duration = Duration::from_secs(5);

/// A failure comes with what the client is to be sent.
pub async fn greet(
    sender: &Rc<Sender>,
    stream: &mut Stream,
    frames: &mut Frames<Packets>,
) -> Result<(Box<Connection>, Takeover), (End, BytesMut)> {
    let mut replies = Replies::new();
    let welcome = async {
        let first = timeout_at(sender.login_deadline, first_packet(stream, frames)).await;
        let (first, mut memory) =
            first.or(Err(Refusal::of(Reason::Protocol, LOGIN_TOO_SLOW)))??;
        memory.end_turn();
        replies.version = packet::version(&first)?;
        admit(sender, &packet::connect(&first)?, &mut replies).await
    };
    welcome.await.map_err(|end| {
        end.refusal().into_iter().for_each(|refusal| replies.refuse_connect(refusal));
        (end, replies.out)
    })
}

async fn first_packet(
    stream: &mut Stream,
    frames: &mut Frames<Packets>,
) -> Result<(BytesMut, Reservation), End> {
    loop {
        if let Some(first) = frames.take()? {
            return Ok(first);
        }
        if !frames.fill(stream, true).await? {
            return Err(End::Left);
        }
    }
}

async fn admit(
    sender: &Rc<Sender>,
    connect: &Connect<'_>,
    replies: &mut Replies,
) -> Result<(Box<Connection>, Takeover), End> {
    let (config, asked) = (sender.broker.config(), |id| connect.properties.number(id));
    replies.packet_bytes_max = asked(property::PACKET_SIZE_MAX).unwrap_or(u32::MAX) as usize;
    replies.wants_problems = asked(property::WANTS_PROBLEMS) != Some(0);
    let client_id = client_id(connect, replies.version)?;
    sender.set_client_id(client_id.as_bytes());
    sender.caller.usage.borrow_mut().software = replies.version.name().into();
    log_in(sender, connect).await?;
    // Or each new connection could store a will, whatever the debt.
    if sender.debt() == Broker::QUOTA_WAIT_MAX {
        return Err(Refusal::of(Reason::Quota, "its quota is used up").into());
    }
    let will = check_will(sender, &client_id, connect, replies.version).await?;

    let asked_expiry_s = match replies.version {
        Version::V3 if !connect.is_clean => u32::MAX,
        _ => asked(property::SESSION_EXPIRY).unwrap_or(0),
    };
    let expiry_s = asked_expiry_s.min(config.mqtt.session_expiry.as_secs() as u32);
    let joining =
        sender.broker.join_session(&sender.caller, &client_id, connect.is_clean, expiry_s);
    let Joined { seat, ousted, predecessor } = joining.await.map_err(|error| match error {
        SessionError::TooManySessions => Refusal::new(Reason::Quota, error),
        _ => Refusal::new(Reason::Unavailable, format!("its session cannot be stored: {error}")),
    })?;
    let _ = timeout(TAKE_OVER_TIME_MAX, predecessor).await;

    let idle_s = config.limits.idle_time.as_secs().clamp(1, u16::MAX.into()) as u16;
    let terms = Terms {
        receive_max: IN_FLIGHT_MAX as u16,
        aliases_max: ALIASES_MAX as u16,
        packet_bytes_max: config.limits.request_size.min(PACKET_BYTES_MAX) as u32,
        expiry_s: (expiry_s != asked_expiry_s).then_some(expiry_s),
        keep_alive_s: (connect.keep_alive_s == 0).then_some(idle_s),
        client_id: connect.client_id.is_empty().then_some(&client_id),
    };
    replies.accept(seat.is_resumed, &terms);
    // Version 3.1.1 cannot be told to keep alive.
    let keep_alive_s = match connect.keep_alive_s {
        0 => (replies.version == Version::V5).then_some(idle_s),
        asked => Some(asked),
    };
    let connection = Box::new(Connection {
        sender: sender.clone(),
        replies: std::mem::replace(replies, Replies::new()),
        is_writing: false,
        client_id,
        seat,
        expiry_s,
        will,
        silence_max: keep_alive_s.map(|seconds| Duration::from_millis(1500) * seconds.into()),
        patience: Patience::new(Instant::now()),
        owes_more: false,
        aliases: Vec::new(),
        unreleased: Default::default(),
        in_flight: Default::default(),
        in_flight_bytes: 0,
        is_storing_once: false,
        has_failed: false,
        held: sender.broker.shared.memory.reservation(),
    });
    Ok((connection, Takeover::Awaited(ousted)))
}

async fn check_will(
    sender: &Sender,
    client_id: &str,
    connect: &Connect<'_>,
    version: Version,
) -> Result<Option<Box<Will>>, Refusal> {
    let Some(will) = connect.will else { return Ok(None) };
    Will::new(sender, client_id, will).await.map(Some).map_err(|refusal| {
        match (version, refusal.reason.return_code()) {
            (Version::V3, None) => Refusal { reason: Reason::NotAuthorized, ..refusal },
            _ => refusal,
        }
    })
}

fn client_id(connect: &Connect<'_>, version: Version) -> Result<Box<str>, Refusal> {
    match connect.client_id {
        "" if version == Version::V3 && !connect.is_clean => {
            Err(Refusal::of(Reason::ClientId, "a session that is not clean needs a client id"))
        }
        "" => Ok(format!("auto-{}", Uuid::new_v4().simple()).into()),
        id if id.len() > NAME_BYTES_MAX => {
            Err(Refusal::new(Reason::ClientId, format!("its id has over {NAME_BYTES_MAX} bytes")))
        }
        id => Ok(id.into()),
    }
}

async fn log_in(sender: &Sender, connect: &Connect<'_>) -> Result<(), End> {
    if connect.properties.get(property::AUTH_METHOD).is_some() {
        let cause = "enhanced authentication is not supported; give a name and a password";
        return Err(Refusal::of(Reason::AuthMethod, cause).into());
    }
    match (connect.user, connect.password) {
        _ if !sender.needs_password() => {}
        (Some(name), Some(password)) => {
            let wrong = Refusal::of(Reason::Password, "the name or the password is wrong");
            sender.log_in(name.as_bytes(), password).await.or(Err(End::Reported(wrong)))?;
        }
        _ => {
            let cause = "the listener needs a name and a password";
            sender.broker.note_failed_login(&sender.caller, cause);
            return Err(End::Reported(Refusal::of(Reason::NotAuthorized, cause)));
        }
    }
    Ok(sender.check_welcome().map_err(|cause| Refusal::of(Reason::NotAuthorized, cause))?)
}
