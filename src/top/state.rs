//! Where the user is, and what each key does. Nothing here draws or waits.

use std::time::Duration;

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Size;

use super::data::{Data, Update};
use super::table::{Facts, Table, TableState};
use super::tail::{Source, Target};
use super::views;
use crate::node::status::{Choice, Scope};

/// A broker may take two seconds to answer, and is asked at least every three.
const STALE_AFTER_S: u64 = 6;
const FILTER_BYTES_MAX: usize = 100;
const PANES_MAX: usize = 3;
/// Six hours of the history.
const LEAP_ROWS: isize = 72;

#[derive(Clone, Debug, PartialEq)]
pub enum Page {
    Overview,
    Disks,
    Shards,
    Topics,
    Groups,
    Clients,
    Events,
    Advice,
    History,
    Topic(String),
    Records(Target),
    Group(String),
    /// A group's id and a member's.
    Member(String, String),
}

pub const TABS: [Page; 8] = {
    use Page::*;
    [Overview, Disks, Shards, Topics, Groups, Clients, Events, Advice]
};

/// A page, and the user's place in each of its tables.
pub struct View {
    pub page: Page,
    pub pane: usize,
    pub tables: [TableState; PANES_MAX],
}

/// Text that covers the page: the help, or all about one row.
pub struct Sheet {
    pub title: &'static str,
    pub facts: Facts,
    pub scroll: usize,
}

pub struct Figures {
    live: Data,
    frozen: Option<Data>,
    /// Why the last poll failed.
    lost: Option<String>,
    pub silent_s: u64,
}

pub struct Place {
    pub tab: usize,
    /// For each tab, the pages opened from it. None is empty.
    trails: [Vec<View>; TABS.len()],
}

pub struct App {
    pub figures: Figures,
    pub place: Place,
    pub sheet: Option<Sheet>,
    pub is_filtering: bool,
    /// Charts show all of the history, not just the latest seconds.
    pub is_zoomed_out: bool,
    /// Shown until the next key.
    pub notice: Option<&'static str>,
    pub has_quit: bool,
    size: Size,
}

impl View {
    fn new(page: Page) -> View {
        View { page, pane: 0, tables: Default::default() }
    }
}

impl Figures {
    pub fn shown(&self) -> &Data {
        self.frozen.as_ref().unwrap_or(&self.live)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    /// Why the figures are out of date, if they are.
    pub fn staleness(&self) -> Option<&str> {
        self.lost.as_deref().or((self.silent_s >= STALE_AFTER_S).then_some("no reply yet"))
    }
}

impl Place {
    pub fn trail(&self) -> &[View] {
        &self.trails[self.tab]
    }

    pub fn view(&self) -> &View {
        self.trail().last().expect("a trail starts with its tab")
    }

    pub fn view_mut(&mut self) -> &mut View {
        self.trails[self.tab].last_mut().expect("a trail starts with its tab")
    }

    fn table_mut(&mut self) -> &mut TableState {
        let view = self.view_mut();
        &mut view.tables[view.pane]
    }

    fn open(&mut self, page: Page) {
        match TABS.iter().position(|tab| *tab == page) {
            Some(tab) => self.tab = tab,
            None => self.trails[self.tab].push(View::new(page)),
        }
    }

    /// Asking for the tab that is open goes back to its first page.
    fn choose(&mut self, tab: usize) {
        if std::mem::replace(&mut self.tab, tab) == tab {
            self.trails[tab].truncate(1);
        }
    }

    fn back(&mut self) {
        if !self.table_mut().filter.is_empty() {
            self.table_mut().filter.clear();
        } else if self.trail().len() > 1 {
            self.trails[self.tab].pop();
        } else {
            self.tab = 0;
        }
    }
}

impl App {
    pub fn new(live: Data, size: Size) -> App {
        App {
            figures: Figures { live, frozen: None, lost: None, silent_s: 0 },
            place: Place { tab: 0, trails: TABS.map(|page| vec![View::new(page)]) },
            sheet: None,
            is_filtering: false,
            is_zoomed_out: false,
            notice: None,
            has_quit: false,
            size,
        }
    }

    /// The least that the open page needs.
    pub fn scope(&self) -> Scope {
        let (none, one) = (Scope::default(), |name: &String| Choice::One(name.clone()));
        match &self.place.view().page {
            Page::Overview if views::is_roomy(self.size) => {
                Scope { topics: true, groups: true, ..none }
            }
            Page::Topics => Scope { topics: true, ..none },
            Page::Topic(name) => Scope { partitions_of: one(name), ..none },
            Page::Groups => {
                let stuck = views::stuck_group(self.place.view(), self.figures.shown());
                Scope { groups: true, details_of: stuck.map_or(Choice::None, one), ..none }
            }
            Page::Group(id) => Scope { groups: true, details_of: one(id), ..none },
            Page::Member(id, _) => Scope { details_of: one(id), ..none },
            Page::Clients => Scope { clients: true, ..none },
            _ => none,
        }
    }

    /// Where the open page reads records, if it does.
    pub fn source(&self) -> Option<Source> {
        let Page::Records(target) = &self.place.view().page else { return None };
        Source::new(&self.figures.live.status, target.clone())
    }

    pub fn shows_week(&self) -> bool {
        self.place.view().page == Page::History
    }

    /// Whether `data` has what the open page shows.
    pub fn is_served_by(&self, data: &Data) -> bool {
        match &self.place.view().page {
            Page::Records(target) => data.records_of(target).is_some(),
            Page::History => data.week.is_some(),
            _ => data.covers(&self.scope()),
        }
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::Status(scope, status) => {
                self.figures.live.take_status(scope, *status);
                self.figures.lost = None;
            }
            Update::Week(answer) => self.figures.live.take_week(answer),
            Update::Lost(cause) => self.figures.lost = Some(cause),
            Update::Records(target, round) => {
                if matches!(&self.place.view().page, Page::Records(open) if *open == target) {
                    self.figures.live.take_records(target, round);
                }
            }
        }
        // A page that is opened during a freeze gets its figures once.
        if !self.is_served_by(self.figures.shown()) && self.is_served_by(&self.figures.live) {
            self.figures.frozen = Some(self.figures.live.clone());
        }
    }

    /// Returns whether the screen changes.
    pub fn note_silence(&mut self, silence: Duration) -> bool {
        let before = std::mem::replace(&mut self.figures.silent_s, silence.as_secs());
        before != silence.as_secs() && self.figures.staleness().is_some()
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Resize(width, height) => self.size = Size { width, height },
            Event::Key(key) => {
                self.notice = None;
                match with_control_keys(key) {
                    None => self.has_quit = true,
                    Some(code) if self.is_filtering => self.type_filter(code),
                    Some(code) if self.sheet.is_some() => self.press_on_sheet(code),
                    Some(code) => self.press(code),
                }
            }
            _ => {}
        }
    }

    fn type_filter(&mut self, code: KeyCode) {
        let table = self.place.table_mut();
        match code {
            KeyCode::Char(typed) if table.filter.len() < FILTER_BYTES_MAX => {
                table.filter.push(typed)
            }
            KeyCode::Backspace => drop(table.filter.pop()),
            KeyCode::Esc => table.filter.clear(),
            KeyCode::Up | KeyCode::Down => return self.press_on_table(code),
            _ => {}
        }
        self.is_filtering = !matches!(code, KeyCode::Enter | KeyCode::Esc);
    }

    fn press_on_sheet(&mut self, code: KeyCode) {
        match (&mut self.sheet, distance(code, usize::from(self.size.height / 2))) {
            (Some(sheet), Some(by)) => sheet.scroll = sheet.scroll.saturating_add_signed(by),
            _ => {
                self.sheet = None;
                if matches!(code, KeyCode::Char('1'..='8') | KeyCode::Tab | KeyCode::BackTab) {
                    self.press(code);
                }
            }
        }
    }

    fn press(&mut self, code: KeyCode) {
        let Figures { live, frozen, .. } = &mut self.figures;
        match code {
            KeyCode::Char('q') => self.has_quit = true,
            KeyCode::Char('?') | KeyCode::F(1) => {
                self.sheet = Some(Sheet { title: "Keys", facts: views::help(), scroll: 0 });
            }
            KeyCode::Char(digit @ '1'..='8') => self.place.choose(digit as usize - '1' as usize),
            KeyCode::Tab => self.place.tab = (self.place.tab + 1) % TABS.len(),
            KeyCode::BackTab => self.place.tab = (self.place.tab + TABS.len() - 1) % TABS.len(),
            KeyCode::Char('f' | ' ') => *frozen = frozen.is_none().then(|| live.clone()),
            KeyCode::Char('w') if self.place.view().page == Page::History => self.place.back(),
            KeyCode::Char('w') => self.place.open(Page::History),
            KeyCode::Char('z') => self.is_zoomed_out ^= true,
            KeyCode::Esc | KeyCode::Backspace => self.place.back(),
            KeyCode::Char('o') => {
                match views::stuck_record(self.place.view(), self.figures.shown()) {
                    Ok(target) => self.place.open(Page::Records(target)),
                    Err(why) => self.notice = Some(why),
                }
            }
            KeyCode::Enter if self.place.view().page == Page::Overview => {
                self.place.open(Page::Advice)
            }
            _ => self.press_on_table(code),
        }
    }

    fn press_on_table(&mut self, code: KeyCode) {
        let view = self.place.view_mut();
        let tables: Vec<Table> = views::tables(&view.page, self.figures.shown());
        let Some(table) = tables.get(view.pane) else { return };
        let state = &mut view.tables[view.pane];
        match code {
            KeyCode::Char('/') => self.is_filtering = true,
            KeyCode::Char('s') => state.sort_by_next(table, 1),
            KeyCode::Char('S') => state.sort_by_next(table, -1),
            KeyCode::Char('r') => state.reverse(table),
            KeyCode::Char('g') | KeyCode::Home => state.go_to_top(),
            KeyCode::Char('l') | KeyCode::Right => view.pane = (view.pane + 1) % tables.len(),
            KeyCode::Char('h') | KeyCode::Left => {
                view.pane = (view.pane + tables.len() - 1) % tables.len();
            }
            KeyCode::Enter => {
                state.step(table, 0);
                match (state.arrange(table).selected(), &table.page, &table.facts) {
                    (Some(row), Some(page), _) => self.place.open(page(row)),
                    (Some(row), None, Some(facts)) => {
                        self.sheet = Some(Sheet { title: "Details", facts: facts(row), scroll: 0 });
                    }
                    _ => {}
                }
            }
            _ => {
                if let Some(by) = distance(code, state.page_rows) {
                    state.step(table, by);
                }
            }
        }
    }
}

/// Turns control keys into the keys that they stand for. `None` is Ctrl-C.
fn with_control_keys(key: KeyEvent) -> Option<KeyCode> {
    match key.code {
        code if !key.modifiers.contains(KeyModifiers::CONTROL) => Some(code),
        KeyCode::Char('c') => None,
        KeyCode::Char('d' | 'f') => Some(KeyCode::PageDown),
        KeyCode::Char('u' | 'b') => Some(KeyCode::PageUp),
        KeyCode::Char('h') => Some(KeyCode::Backspace),
        _ => Some(KeyCode::Null),
    }
}

/// How many rows a key moves by.
fn distance(code: KeyCode, page_rows: usize) -> Option<isize> {
    let page = page_rows.max(1) as isize;
    match code {
        KeyCode::Char('j') | KeyCode::Down => Some(1),
        KeyCode::Char('k') | KeyCode::Up => Some(-1),
        KeyCode::Char('[') => Some(LEAP_ROWS),
        KeyCode::Char(']') => Some(-LEAP_ROWS),
        KeyCode::PageDown => Some(page),
        KeyCode::PageUp => Some(-page),
        KeyCode::Char('G') | KeyCode::End => Some(isize::MAX),
        KeyCode::Char('g') | KeyCode::Home => Some(isize::MIN),
        _ => None,
    }
}
