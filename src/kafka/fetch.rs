//! Fetch: gathers records until there are enough, a limit is reached or the time is up.

use std::pin::pin;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hashlink::{LinkedHashMap, LinkedHashSet};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use tokio::time::{Instant, sleep, sleep_until};

use super::fetch_session::{Session, Sessions, Slot, SlotId};
use super::{Context, errors};
use crate::auth::{Direction, Operation, Resource};
use crate::broker::{Memory, Reservation};
use crate::catalog::{NAME_LEN_MAX, Snapshot};
use crate::door::send::FRUGAL_BYTES;
use crate::log::{Limit, LogId, Piece};
use crate::shard::{Bounds, Fetched, Read};
use crate::stats::Counter;
use crate::wire::{self, Malformed, RequestHeader};

/// Kafka's `fetch.max.bytes`.
const REPLY_BYTES_MAX: u64 = 55 << 20;
/// The same, while memory is short.
const REPLY_BYTES_SHORT: u64 = 256 << 10;
/// A client that has gone cannot always be noticed while its fetch waits.
const WAIT_MAX: Duration = Duration::from_secs(600);
/// How often a fetch that waits with records in hand looks whether memory has become short.
const HOARD_POLL: Duration = Duration::from_millis(250);
const PARTITIONS_MAX: usize = 130_000;
/// A client whose fetch had no room to wait, and found nothing, is left unheard for this long so that it does not spin.
const REST_MAX: Duration = Duration::from_millis(100);
const STORAGE_ERROR_SINCE: i16 = 6;

/// What one partition has to tell.
struct Answer {
    bounds: Result<Bounds, ResponseError>,
    /// Each a producer id and its first offset.
    aborted: Vec<(i64, i64)>,
    pieces: Vec<Piece>,
    bytes: u64,
    next_offset: i64,
    edition: u32,
}

struct Gathering {
    answers: LinkedHashMap<SlotId, Answer>,
    bytes: u64,
    bytes_max: u64,
    /// An error or a full partition makes waiting pointless.
    finished: bool,
    /// The first slot whose records did not fit, because other shards had used the same room. It is
    /// read again for what is left.
    squeezed: Option<SlotId>,
    /// The client claims to be a broker, and has not that right.
    is_denied: bool,
}

/// `hung_up` ends the wait early. The memory of the reply is added to `memory`. Also returns how long
/// its quota holds the client back.
pub async fn answer(
    context: &Context<'_>,
    sessions: &mut Sessions,
    header: &RequestHeader,
    mut body: Bytes,
    memory: &mut Reservation,
    hung_up: impl Future<Output = ()>,
) -> Result<(Vec<Piece>, Duration), Malformed> {
    let request: FetchRequest = context.decode(&mut body)?;
    check_size(&request)?;
    let (read_committed, shared) = (request.isolation_level == 1, &context.broker.shared);
    let mut session = match sessions.take(&request, header.version, &shared.session_memory) {
        Ok(session) => session,
        Err(error) => {
            return Ok((
                encode(header, (error.code(), 0), Duration::ZERO, read_committed, Vec::new()),
                Duration::ZERO,
            ));
        }
    };
    let allowed = reply_bytes_max(&shared.memory);
    // A second's worth at most, and nothing for a client that has come back on a new connection to dodge its wait.
    let rate = context.broker.quota_rate(context.caller, context.client_id, Direction::Fetch);
    let is_in_debt = rate.is_some() && !context.charge(Direction::Fetch, 0).is_zero();
    let bytes_max = (request.max_bytes.max(0) as u64).min(allowed).min(rate.unwrap_or(u64::MAX));
    let bytes_min = (request.min_bytes.max(0) as u64).min(bytes_max.max(1));
    let deadline =
        Instant::now() + Duration::from_millis(request.max_wait_ms.max(0) as u64).min(WAIT_MAX);
    context.caller.usage.borrow_mut().fetch_min_bytes = Some(request.min_bytes);
    let is_replica = request.replica_id.0.max(request.replica_state.replica_id.0) >= 0;
    let is_denied = is_replica && !context.authorize(Operation::ClusterAction, Resource::CLUSTER);
    drop((request, body));
    let finished = is_in_debt || !session.may_wait();
    let rest = if finished && !is_in_debt {
        deadline.saturating_duration_since(Instant::now()).min(REST_MAX)
    } else {
        Duration::ZERO
    };
    // One that is answered at once keeps what it was given, for a session that its share cannot hold.
    if !finished {
        memory.resize(0);
        memory.end_turn();
    }

    let mut gathering = Gathering {
        answers: LinkedHashMap::new(),
        bytes: 0,
        bytes_max,
        finished,
        squeezed: None,
        is_denied,
    };
    let (mut unread, mut time_up) = (
        if is_in_debt { LinkedHashSet::new() } else { session.take_waiting() },
        pin!(async {
            tokio::select! { () = sleep_until(deadline) => {}, () = hung_up => {} }
        }),
    );
    loop {
        unread = gathering.read(context, &mut session, unread, memory).await;
        if let Some(id) = gathering.squeezed.take() {
            gathering.read(context, &mut session, [id].into_iter().collect(), memory).await;
        }
        let hoards = memory.bytes() > FRUGAL_BYTES;
        if gathering.finished
            || gathering.bytes >= bytes_min
            || Instant::now() >= deadline
            || (hoards && !shared.memory.has_room())
        {
            break;
        }
        session.add_changed(&mut unread);
        if unread.is_empty() {
            tokio::select! {
                biased;
                () = session.mailbox.wait() => session.add_changed(&mut unread),
                () = &mut time_up => break,
                () = async { sleep(HOARD_POLL).await }, if hoards => {}
            }
        }
    }
    gathering.count(context, &mut session);
    let throttle = context.charge(Direction::Fetch, gathering.bytes);
    let rest =
        if gathering.bytes == 0 && !gathering.answers.is_empty() { rest } else { Duration::ZERO };
    let told = gathering.conclude(context, &mut session);
    let reply = encode(header, (0, session.id), throttle, read_committed, told);
    sessions.keep(session);
    memory.resize(reply.iter().map(Piece::memory_bytes).sum());
    Ok((reply, throttle.max(rest)))
}

fn check_size(request: &FetchRequest) -> Result<(), Malformed> {
    let asked = request.topics.iter().map(|topic| &topic.topic);
    let mut names = asked.chain(request.forgotten_topics_data.iter().map(|topic| &topic.topic));
    if names.any(|name| name.len() > NAME_LEN_MAX) {
        return Err(Malformed(format!("a topic name is longer than {NAME_LEN_MAX} bytes")));
    }
    if request.topics.iter().map(|topic| topic.partitions.len()).sum::<usize>() > PARTITIONS_MAX {
        return Err(Malformed(format!(
            "a Fetch request names more than {PARTITIONS_MAX} partitions"
        )));
    }
    Ok(())
}

fn reply_bytes_max(memory: &Memory) -> u64 {
    match memory.has_room() {
        true => REPLY_BYTES_MAX,
        false if memory.is_overrun() => FRUGAL_BYTES as u64,
        false => REPLY_BYTES_SHORT,
    }
}

impl Gathering {
    /// Reads on from where each slot stands. Returns those that are worth reading again at once.
    async fn read(
        &mut self,
        context: &Context<'_>,
        session: &mut Session,
        mut slots: LinkedHashSet<SlotId>,
        memory: &mut Reservation,
    ) -> LinkedHashSet<SlotId> {
        let mut again = LinkedHashSet::new();
        loop {
            slots = self.read_once(context, session, slots, memory, &mut again).await;
            if slots.is_empty() {
                return again;
            }
        }
    }

    /// Returns the slots that have only passed over a batch with no record for them. Some clients
    /// would ask for that batch for ever, so it is sent only where nothing follows it.
    async fn read_once(
        &mut self,
        context: &Context<'_>,
        session: &mut Session,
        slots: LinkedHashSet<SlotId>,
        memory: &mut Reservation,
        again: &mut LinkedHashSet<SlotId>,
    ) -> LinkedHashSet<SlotId> {
        let (catalog, mut asked, mut reads) = (context.broker.catalog(), Vec::new(), Vec::new());
        let committed = session.committed;
        for id in slots {
            let slot = session.slot(id);
            if !self.answers.contains_key(&id) {
                let fresh = Answer {
                    bounds: Ok(Bounds::default()),
                    aborted: Vec::new(),
                    pieces: Vec::new(),
                    bytes: 0,
                    next_offset: slot.offset,
                    edition: 0,
                };
                self.answers.insert(id, fresh);
            }
            let planned = match self.is_denied {
                true => Err(ResponseError::TopicAuthorizationFailed),
                false => plan(context, &catalog, slot, &self.answers[&id], committed),
            };
            match planned {
                Ok(read) => {
                    asked.push((id, read.1.max_bytes));
                    reads.push(read);
                }
                Err(error) => self.fail(id, error),
            }
        }
        let total = Limit { bytes: self.room(), first_batch_whole: self.bytes == 0 };
        let results = context.broker.read(context.caller, reads, total).await;
        // Many fetches may have begun while there was room.
        self.bytes_max = self.bytes_max.min(reply_bytes_max(memory.memory()));
        let mut passed_over = LinkedHashSet::new();
        for ((id, max_bytes), result) in asked.into_iter().zip(results) {
            match result {
                Ok(fetched) => {
                    let caught_up =
                        fetched.records.next_offset >= fetched.bounds.end_offset(committed);
                    if fetched.records.is_hollow && !caught_up {
                        self.answers[&id].next_offset = fetched.records.next_offset;
                        passed_over.insert(id);
                    } else if self.take(id, fetched, max_bytes, committed, memory)
                        && !(caught_up && session.slot(id).watch.is_armed())
                    {
                        again.insert(id);
                    }
                }
                Err(error) => self.fail(id, errors::read_error(&error)),
            }
        }
        passed_over
    }

    fn room(&self) -> u64 {
        self.bytes_max.saturating_sub(self.bytes)
    }

    /// Returns whether any records were taken.
    fn take(
        &mut self,
        id: SlotId,
        fetched: Fetched,
        max_bytes: u64,
        committed: bool,
        memory: &mut Reservation,
    ) -> bool {
        let Fetched { bounds, records, aborted, edition } = fetched;
        let fits = self.bytes == 0 || records.bytes <= max_bytes.min(self.room());
        if !fits {
            self.squeezed.get_or_insert(id);
        }
        let answer = &mut self.answers[&id];
        answer.bounds = Ok(bounds);
        let is_outdated = answer.edition != edition && answer.bytes > 0;
        if records.bytes == 0 || self.squeezed.is_some() || is_outdated {
            self.finished |= answer.next_offset < bounds.end_offset(committed);
            return false;
        }
        memory.grow(
            records.pieces.iter().map(Piece::memory_bytes).sum::<usize>()
                + 2 * size_of_val(&aborted[..]),
        );
        answer.aborted.extend(aborted);
        (answer.bytes, answer.next_offset) = (answer.bytes + records.bytes, records.next_offset);
        answer.pieces.extend(records.pieces);
        answer.edition = edition;
        self.bytes += records.bytes;
        true
    }

    /// Records that came before the error are sent, and the next fetch meets the error.
    fn fail(&mut self, id: SlotId, error: ResponseError) {
        let answer = &mut self.answers[&id];
        if answer.bytes == 0 {
            answer.bounds = Err(error);
        }
        self.finished = true;
    }

    fn count(&self, context: &Context<'_>, session: &mut Session) {
        let (stats, mut usage) = (context.broker.stats(), context.caller.usage.borrow_mut());
        usage.fetches += 1;
        usage.empty_fetches += u64::from(self.bytes == 0);
        usage.bytes_out += self.bytes;
        stats.add(Counter::BytesOut, self.bytes);
        let records = self
            .answers
            .iter()
            .map(|(&id, answer)| (answer.next_offset - session.slot(id).offset) as u64);
        stats.add(Counter::RecordsOut, records.sum());
        if let Some(error) = self.answers.values().find_map(|answer| answer.bounds.err()) {
            stats.add_error(ApiKey::Fetch as i16);
            usage.note_refusal(format_args!("Fetch: {error}"));
        }
    }

    /// The partitions that the client has not already been told about.
    fn conclude(
        self,
        context: &Context<'_>,
        session: &mut Session,
    ) -> Vec<(wire::fetch::Partition, Vec<Piece>)> {
        // Those that were served go to the back, so that none can starve the others.
        for served in [false, true] {
            let answers = self.answers.iter().filter(|(_, answer)| (answer.bytes > 0) == served);
            answers.for_each(|(&id, _)| session.look_again(id));
        }
        let tell = |(id, mut answer): (SlotId, Answer)| {
            let slot = session.slot(id);
            let before = std::mem::replace(&mut slot.told, answer.bounds.ok());
            let unknown = Bounds { start_offset: -1, stable_offset: -1, high_watermark: -1 };
            let Bounds { start_offset, stable_offset, high_watermark } =
                answer.bounds.unwrap_or(unknown);
            // Older franz-go depends on the order.
            answer
                .aborted
                .sort_unstable_by_key(|&(producer_id, first_offset)| (first_offset, producer_id));
            answer.aborted.dedup();
            let error = answer.bounds.err().map_or(0, |error| {
                context.broker.stats().add(Counter::FailedReads, 1);
                errors::code(error, context.version >= STORAGE_ERROR_SINCE)
            });
            (answer.bytes > 0 || error != 0 || before != slot.told).then(|| {
                let partition = wire::fetch::Partition {
                    topic: slot.topic.clone(),
                    index: slot.index,
                    error,
                    high_watermark,
                    last_stable_offset: stable_offset,
                    log_start_offset: start_offset,
                    aborted: answer.aborted,
                    records_len: answer.bytes as usize,
                };
                (partition, answer.pieces)
            })
        };
        self.answers.into_iter().filter_map(tell).collect()
    }
}

/// The read that continues `answer`, and the shard to ask.
fn plan(
    context: &Context<'_>,
    catalog: &Snapshot,
    slot: &Slot,
    answer: &Answer,
    committed: bool,
) -> Result<(u16, Read), ResponseError> {
    let topic = context.find_topic(catalog, &slot.topic, Operation::Read)?;
    let placement = topic.partition(slot.index).ok_or(ResponseError::UnknownTopicOrPartition)?;
    errors::check_leader_epoch(placement.leader_epoch, slot.leader_epoch)?;
    let read = Read {
        log: LogId { topic: topic.id, partition: slot.index },
        offset: answer.next_offset,
        max_bytes: slot.max_bytes.saturating_sub(answer.bytes),
        committed,
        watch: slot.watch.clone(),
    };
    Ok((placement.shard, read))
}

/// The reply as pieces of its frame, with each partition's records between them.
fn encode(
    header: &RequestHeader,
    (error, session_id): (i16, i32),
    throttle: Duration,
    read_committed: bool,
    told: Vec<(wire::fetch::Partition, Vec<Piece>)>,
) -> Vec<Piece> {
    let (partitions, records): (Vec<_>, Vec<_>) = told.into_iter().unzip();
    let response = wire::fetch::Response {
        error,
        throttle_ms: throttle.as_millis() as i32,
        session_id,
        read_committed,
        partitions: &partitions,
    };
    let mut frame = BytesMut::with_capacity(64 + partitions.len() * 64);
    let positions =
        wire::fetch::encode(&mut frame, header.correlation_id, header.version, &response);
    let (frame, mut pieces, mut sent) = (frame.freeze(), Vec::new(), 0);
    for (position, records) in
        positions.into_iter().zip(records).filter(|(_, records)| !records.is_empty())
    {
        pieces.push(Piece::Memory(frame.slice(sent..position)));
        pieces.extend(records);
        sent = position;
    }
    pieces.push(Piece::Memory(frame.slice(sent..)));
    pieces
}
