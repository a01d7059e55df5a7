//! Syslog's two framings, and its fields.

use super::{Parser, texts};
use crate::ingest::syslog::{fields, framing};

pub(super) const STREAM: Parser = Parser { parse: stream, seeds };

fn stream(input: &[u8]) -> bool {
    let (messages, rest) = framing::cut_up(input, input.len().max(1));
    assert_eq!(framing::cut_up(input, 1), (messages.clone(), rest));
    let parsed = messages.iter().filter_map(|&(message, _)| {
        fields::parse(message).inspect(|fields| assert!(message.ends_with(fields.text)))
    });
    parsed.count() > 0
}

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "<165>1 2003-10-11T22:14:15.003Z box app 7 ID47 [a b=\"\\\"]\"][c] \u{feff}text\r\n",
        "<34>Oct  1 22:14:15 box su[12]: text\0<30>2027-01-02T03:04:05Z a: b\n",
        "17 <14>1 - - - - - -8 <1>a\nb c12 plain\n",
    ])
}
