//! How those who share a batch hear what became of it.

use std::cell::{OnceCell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use crate::ingest::Refusal;

/// Where a durable record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub partition: i32,
    pub offset: i64,
}

/// One batch's.
#[derive(Default)]
pub(super) struct Fate {
    /// Of its first record.
    outcome: OnceCell<Result<Stored, Refusal>>,
    waiting: RefCell<Vec<Waker>>,
}

impl Fate {
    pub fn decide(&self, outcome: Result<Stored, Refusal>) {
        self.outcome.get_or_init(|| outcome);
        self.waiting.take().into_iter().for_each(Waker::wake);
    }
}

/// Resolves when its record is durable or refused. It may be polled again after that.
pub struct Receipt {
    fate: Rc<Fate>,
    index: u32,
    bytes: u32,
    /// Its place among those who wait.
    place: Option<u32>,
}

impl Receipt {
    pub(super) fn new(fate: Rc<Fate>, index: u32, bytes: usize) -> Receipt {
        Receipt { fate, index, bytes: bytes as u32, place: None }
    }

    /// Of its record, with key and headers.
    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// `None` until it has resolved.
    pub fn outcome(&self) -> Option<Result<Stored, Refusal>> {
        let own = |first: Stored| Stored { offset: first.offset + i64::from(self.index), ..first };
        Some(self.fate.outcome.get()?.clone().map(own))
    }
}

impl Future for Receipt {
    type Output = Result<Stored, Refusal>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(outcome) = self.outcome() {
            return Poll::Ready(outcome);
        }
        let Receipt { fate, place, .. } = self.get_mut();
        let mut waiting = fate.waiting.borrow_mut();
        match *place {
            Some(place) => waiting[place as usize].clone_from(context.waker()),
            None => {
                *place = Some(waiting.len() as u32);
                waiting.push(context.waker().clone());
            }
        }
        Poll::Pending
    }
}

/// Resolves when all of a request's records have: to their places in order, or the first refusal.
pub struct Receipts {
    all: Vec<Receipt>,
    resolved: usize,
}

impl Receipts {
    pub(super) fn new(all: Vec<Receipt>) -> Receipts {
        Receipts { all, resolved: 0 }
    }

    /// How many are durable so far. After a refusal, this tells whether a part was stored.
    pub fn stored(&self) -> usize {
        let outcomes = self.all.iter().filter_map(Receipt::outcome);
        outcomes.filter(|outcome| outcome.as_ref().err().is_none_or(Refusal::is_stored)).count()
    }
}

impl Future for Receipts {
    type Output = Result<Vec<Stored>, Refusal>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Receipts { all, resolved } = self.get_mut();
        while let Some(receipt) = all.get_mut(*resolved) {
            let _ = ready!(Pin::new(receipt).poll(context));
            *resolved += 1;
        }
        Poll::Ready(all.iter().filter_map(Receipt::outcome).collect())
    }
}
