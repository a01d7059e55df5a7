//! Screens as text, and what keys and answers do to them.

mod copies;
mod doors;
mod fixture;
mod history;
mod security;
mod uplinks;
mod week;

use std::cell::Cell;
use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier};

use super::data::Update;
use super::format::Unit;
use super::look::Look;
use super::state::Page;
use super::table::{Table, number};
use super::widgets::table::draw_glance;
use crate::node::status::{Choice, CleanerStatus, Diagnosis, Scope, Status, TransactionStatus};
use fixture::{Rig, partition, status};

/// Every page, and the keys that lead to it.
const PAGES: [(&str, &str); 18] = [
    ("overview", "1"),
    ("disks", "2"),
    ("shards", "3"),
    ("topics", "4"),
    ("partitions", "4\n"),
    ("records", "4\n\n"),
    ("record", "4\n\n\n"),
    ("groups", "5"),
    ("group_members", "5\n"),
    ("group_partitions", "5\n→"),
    ("group_rebalances", "5\n→→"),
    ("member", "5\n\n"),
    ("stuck_record", "5o"),
    ("clients", "6"),
    ("events", "7"),
    ("advice", "8"),
    ("week", "w"),
    ("help", "?"),
];

fn rig() -> Rig {
    Rig::new(status(""), 80, 24)
}

#[test]
fn every_page_at_80_by_24() {
    for (name, keys) in PAGES {
        insta::assert_snapshot!(name, rig().press(keys).screen());
    }
}

#[test]
fn a_large_screen_shows_more() {
    for (name, keys) in [("overview", "1"), ("shards", "3"), ("group", "5\n")] {
        let screen = Rig::new(status(""), 200, 50).press(keys).screen();
        insta::assert_snapshot!(format!("large_{name}"), screen);
    }
}

#[test]
fn a_bad_config_and_a_lost_broker_show_on_every_page() {
    for (_, keys) in PAGES {
        let mut rig = rig();
        rig.broker.config.error = Some("line 3: did you mean \"retention\"?".into());
        rig.press(keys).app.update(Update::Lost("connection refused".into()));
        let screen = rig.draw().screen();
        assert!(screen.contains("BAD CONFIG, not applied: line 3"), "{screen}");
        assert!(screen.contains("STALE") && screen.contains("connection refused"), "{screen}");
        assert!(!rig.poll().screen().contains("STALE"));
    }
}

#[test]
fn the_cleaner_is_shown_while_it_has_work() {
    let mut rig = rig();
    rig.broker.cleaner.failing.clear();
    rig.broker.cleaner.failing_partitions = 0;
    assert!(rig.press("4").screen().contains("Compaction ─ running"));
    rig.broker.cleaner.running.clear();
    assert!(rig.poll().screen().contains("Compaction ─ idle"));
    rig.broker.cleaner = CleanerStatus::default();
    assert!(!rig.poll().screen().contains("Compaction"));
}

#[test]
fn open_transactions_are_listed_below_the_groups_that_they_hold_back() {
    let mut rig = rig();
    rig.broker.groups[0].diagnosis = Diagnosis::HeldBack(41);
    rig.broker.transactions.ids = 3;
    rig.broker.transactions.listed = vec![TransactionStatus {
        id: "invoices\x1b[2J".into(),
        producer_id: 41,
        epoch: 6,
        state: "Ongoing".into(),
        age_seconds: 130.0,
        timeout_seconds: 900.0,
        partitions: vec![("orders".into(), 0), ("orders".into(), 2)],
        partition_count: 30,
        holds_back: vec!["archive".into()],
        holds_back_count: 1,
    }];
    insta::assert_snapshot!("transactions", rig.press("5→").screen());
    rig.broker.transactions = Default::default();
    let screen = rig.poll().screen();
    assert!(screen.contains("billing") && !screen.contains("transactions"), "{screen}");
}

#[test]
fn a_silent_broker_is_stale_too() {
    let mut rig = rig();
    assert!(!rig.app.note_silence(Duration::from_secs(2)));
    assert!(rig.app.note_silence(Duration::from_secs(7)));
    assert!(rig.draw().screen().contains("no answer from the broker for 7s"));
}

#[test]
fn each_page_asks_for_the_least_that_it_needs() {
    let (none, billing) = (Scope::default, Choice::One("billing".into()));
    for (keys, scope) in [
        ("1", none()),
        ("4", Scope { topics: true, ..none() }),
        ("4\n", Scope { partitions_of: Choice::One("orders".into()), ..none() }),
        ("4\n\n", none()),
        ("5j", Scope { groups: true, ..none() }),
        ("5\n", Scope { groups: true, details_of: billing, ..none() }),
        ("6", Scope { clients: true, ..none() }),
    ] {
        assert_eq!(rig().press(keys).app.scope(), scope, "{keys:?}");
    }
}

#[test]
fn enter_goes_down_and_escape_comes_back_to_the_same_row() {
    let mut rig = rig();
    assert!(rig.press("4\n↓j\n").screen().contains("orders-2 live"));
    assert!(rig.press("\t4\x1b").selected_row().contains("50002"));
    assert_eq!(rig.press("4").app.place.view().page, Page::Topics);
    assert_eq!(rig.press("\x1b").app.place.view().page, Page::Overview);
    assert!(!rig.press("?q").app.has_quit, "the first q closes the help");
    assert!(rig.press("q").app.has_quit);
}

#[test]
fn a_filter_takes_every_letter_and_ignores_case() {
    let mut rig = rig();
    rig.broker.cleaner = CleanerStatus::default();
    assert!(rig.press("4/q1").screen().contains("Nothing matches") && !rig.app.has_quit);
    let screen = rig.press("\x1b/SENS\n").screen();
    assert!(screen.contains("sensors") && !screen.contains("orders"), "{screen}");
    assert!(rig.press("\x1b").screen().contains("orders"));
}

#[test]
fn the_selection_follows_its_row() {
    let mut rig = rig();
    assert!(rig.press("4j").selected_row().contains("sensors"));
    assert!(rig.press("sr").selected_row().contains("sensors"));
    assert!(rig.screen().contains("by topic ▼ · 1 of 2"));
    let mut newer = rig.broker.topics[0].clone();
    newer.name = "zebras".into();
    rig.broker.topics.push(newer);
    assert!(rig.poll().selected_row().contains("sensors") && rig.screen().contains("2 of 3"));
    rig.broker.topics.remove(1);
    assert!(rig.poll().selected_row().contains("orders"), "its neighbour takes its place");
}

#[test]
fn a_freeze_holds_the_figures_and_still_opens_pages() {
    let mut rig = rig();
    assert!(rig.press("f4").screen().contains("sensors"));
    let frozen = rig.screen();
    rig.broker.topics.clear();
    assert!(frozen.contains("FROZEN") && rig.poll().screen() == frozen);
    assert!(rig.press("f").screen().contains("No topics yet"));
}

#[test]
fn one_key_opens_the_stuck_record_through_loopback() {
    for keys in ["5o", "5\no", "5\njo", "5\n→o", "5\n\no"] {
        let source = rig().press(keys).app.source().unwrap();
        assert_eq!(source.address.to_string(), "127.0.0.1:9092");
        assert_eq!((source.target.partition, source.target.from), (1, Some(8000)), "{keys:?}");
    }
    assert!(rig().press("5jo").screen().contains("No member is stuck"));
}

#[test]
fn hostile_text_is_spelled_out() {
    let mark = "\x1b[2J\u{9b}\x07\r\n\t\u{202e}\u{2066}\u{200f}\u{61c}\u{2028}界e\u{301}";
    let is_hostile = |c: char| c != '\n' && mark.contains(c) && !"[2J界e\u{301}".contains(c);
    for (name, keys) in PAGES {
        let mut rig = Rig::new(status(mark), 200, 50);
        rig.broker.config.error = Some(mark.into());
        rig.value = [b"\xff\xfe", mark.as_bytes()].concat();
        let screen = rig.press(keys).screen();
        assert!(!screen.contains(is_hostile), "{name}: {screen:?}");
        let (spelled, has_names) = (screen.matches(r"\u{1b}").count(), !"23".contains(keys));
        assert!(spelled > usize::from(has_names), "{name}: {screen}");
    }
}

#[test]
fn without_colour_the_words_are_the_same_and_the_selection_shows() {
    for (_, keys) in PAGES {
        let mut plain = rig();
        plain.look = Look { has_colour: false, is_console: false };
        assert_eq!(plain.press(keys).screen(), rig().press(keys).screen());
        let cells = &plain.terminal.backend().buffer().content;
        assert!(cells.iter().all(|cell| (cell.fg, cell.bg) == (Color::Reset, Color::Reset)));
        assert!(cells.iter().any(|cell| cell.modifier.contains(Modifier::REVERSED)));
    }
}

#[test]
fn the_linux_console_gets_only_what_its_font_has() {
    for (_, keys) in PAGES {
        let mut rig = rig();
        rig.look.is_console = true;
        let screen = rig.press(keys).screen();
        let foreign = screen.chars().find(|&c| !c.is_ascii() && !"─│┌┐└┘▄█■·µ▲▼←↑→↓".contains(c));
        assert_eq!(foreign, None, "{screen}");
        let is_named = |colour| !matches!(colour, Color::Rgb(..) | Color::Indexed(_));
        let cells = &rig.terminal.backend().buffer().content;
        assert!(cells.iter().all(|cell| is_named(cell.fg) && is_named(cell.bg)));
    }
}

#[test]
fn any_keys_at_any_size_leave_a_screen() {
    let mut random = fastrand::Rng::with_seed(5);
    let keys: Vec<char> = "12345678455\n\n\n\n\t\x1b→⇟jkgGsSrozfw[]/?".chars().collect();
    let mut sizes = vec![(0, 0), (1, 1), (39, 200), (40, 10), (1000, 10), (500, 200)];
    sizes.extend((0..60).map(|_| (random.u16(38..140), random.u16(9..45))));
    for (round, (width, height)) in sizes.into_iter().enumerate() {
        let broker = if round % 7 == 6 { Status::default() } else { status(&"界".repeat(round)) };
        let mut rig = Rig::new(broker, width, height);
        rig.broker.config.error = (round % 3 == 0).then(|| "wrong ".repeat(99));
        rig.broker.config.needs_restart = vec!["storage.dirs".into(); round % 4 * 9];
        let typed: String = (0..40).map(|_| keys[random.usize(..keys.len())]).collect();
        rig.press(&typed);
        assert!(width < 7 || rig.screen().contains("weirlog"), "{width}x{height}");
    }
}

#[test]
fn ten_thousand_partitions_can_be_paged_sorted_and_searched() {
    let mut rig = rig();
    rig.broker.partitions = (0..10_000).map(|index| partition("orders", index)).collect();
    assert!(rig.press("4\n⇟").screen().contains(" 18 of 10000"));
    assert!(rig.press("G").selected_row().contains("59999"));
    assert!(rig.press("ssssssg").selected_row().contains("630 MB"));
    assert!(rig.press("/7777\n").selected_row().contains("57777"));
}

#[test]
fn only_visible_rows_are_looked_at() {
    let looked_at = Cell::new(0);
    let cell = |row: i64| {
        looked_at.set(looked_at.get() + 1);
        number(Unit::Exact, row as f64)
    };
    let table = Table::of("Rows", 0..10_000, |row| ("", row)).right("ROW", 5, cell).or_else("");
    let area = Rect::new(0, 0, 80, 23);
    draw_glance(&table, area, &mut Buffer::empty(area));
    assert_eq!(looked_at.get(), 20);
}

#[test]
fn numbers_round_into_the_next_unit() {
    for (unit, value, text) in [
        (Unit::Count, 0.4, "0.4"),
        (Unit::Count, 999.6, "1.00k"),
        (Unit::Bytes, 99_960.0, "100 kB"),
        (Unit::Micros, 2560.0, "2.56 ms"),
        (Unit::Seconds, 59.7, "1m00s"),
        (Unit::Percent, 0.01, "0.1%"),
        (Unit::Skew, -1.8e9, "-20833d"),
        (Unit::Clock, 1e18, "1000000000000000000"),
    ] {
        assert_eq!(unit.show(value), text);
    }
}
