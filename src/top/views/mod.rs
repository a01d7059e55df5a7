//! What each page shows: its tables, and the charts above them.

mod chrome;
mod cleaner;
mod clients;
mod copies;
mod disks;
mod doors;
mod events;
mod group;
mod groups;
mod overview;
mod shards;
mod topics;
mod transactions;
mod uplinks;
mod week;

use ratatui::prelude::*;

use super::data::Data;
use super::look::Look;
use super::state::{App, Page, View};
use super::table::{Facts, Table};
use super::widgets::chart::{Card, draw_cards};
use super::widgets::{boxed, fact_lines, panel, table::draw_panes, take_bottom, take_top};

pub use chrome::help;
pub use groups::{stuck_group, stuck_record};
pub use overview::is_roomy;

const SIZE_MIN: Size = Size::new(40, 10);
/// A lower page has no charts above its tables.
const CHARTED_HEIGHT_MIN: u16 = 16;
const SHORT_LIST_ROWS: usize = 7;

/// A page's tables, in the order in which the left and right keys visit them.
pub fn tables<'a>(page: &Page, data: &'a Data) -> Vec<Table<'a>> {
    match page {
        Page::Overview => Vec::new(),
        Page::Disks => vec![disks::table(data)],
        Page::Shards => vec![shards::cores(data), shards::apis(data)],
        Page::Topics => [topics::topics(data)].into_iter().chain(uplinks::table(data)).collect(),
        Page::Topic(name) => vec![topics::partitions(data, name)],
        Page::Records(target) => vec![topics::records(data, target)],
        Page::Groups => {
            [groups::table(data)].into_iter().chain(transactions::table(data)).collect()
        }
        Page::Group(id) => {
            vec![
                group::members(data, id),
                group::partitions(data, id, None),
                group::rebalances(data, id),
            ]
        }
        Page::Member(id, member) => vec![group::partitions(data, id, Some(member))],
        Page::Clients => vec![clients::connections(data), events::refusals(data)],
        Page::Events => vec![events::events(data)],
        Page::History => week::tables(data),
        Page::Advice => vec![events::advice(data)],
    }
}

pub fn draw(app: &mut App, look: Look, buffer: &mut Buffer) {
    let mut area = buffer.area;
    if area.width < SIZE_MIN.width || area.height < SIZE_MIN.height {
        let need = format!("weirlog top needs {SIZE_MIN}");
        return Text::from_iter([need.as_str(), "q quits"]).render(area, buffer);
    }
    chrome::draw_header(app, &mut area, buffer);
    chrome::draw_hints(app, take_bottom(&mut area, 1), buffer);
    let is_served = app.is_served_by(app.figures.shown());
    let (data, view) = (app.figures.shown(), app.place.view_mut());
    let mut tables = tables(&view.page, data);
    // A table may have gone since it was chosen.
    view.pane = view.pane.min(tables.len().saturating_sub(1));
    if !is_served {
        tables.iter_mut().for_each(|table| table.empty = "Waiting for the broker…".into());
    }
    let mut canvas = Canvas { data, is_zoomed_out: app.is_zoomed_out, area, buffer };
    canvas.draw_charts(view, &tables);
    draw_panes(&tables, view, canvas.area, buffer);
    if let Some(sheet) = &mut app.sheet {
        chrome::draw_sheet(sheet, area, buffer);
    }
    look.apply(buffer);
}

/// The part of a page that is still free.
struct Canvas<'a> {
    data: &'a Data,
    is_zoomed_out: bool,
    area: Rect,
    buffer: &'a mut Buffer,
}

impl Canvas<'_> {
    fn draw_charts(&mut self, view: &mut View, tables: &[Table]) {
        match view.page {
            Page::Topics => cleaner::draw(self),
            Page::Disks => copies::draw(self),
            Page::Clients => {
                doors::draw(self);
                clients::draw_protection(self);
            }
            _ => {}
        }
        let (data, height) = (self.data, self.area.height);
        let usual = (height / 4).clamp(6, 14);
        match &view.page {
            Page::Overview => overview::draw(self),
            _ if height < CHARTED_HEIGHT_MIN => {}
            Page::Disks => {
                let disk = view.tables[0].arrange(&tables[0]).selected().unwrap_or(0);
                let spare = height.saturating_sub(tables[0].length.min(8) as u16 + 9);
                // With several disks their list matters more than a second row of charts.
                let rows = if spare < 10 && tables[0].length > 1 { 1 } else { 2 };
                let cards = data.status.disks.get(disk).map(|disk| disks::cards(data, disk));
                for row in cards.into_iter().flatten().take(rows.into()) {
                    self.cards(row, (spare / rows).max(5));
                }
            }
            Page::Shards => {
                let shard = view.tables[0].arrange(&tables[0]).selected().unwrap_or(0);
                shards::draw_load(self, shard, usual);
            }
            Page::History => week::draw_charts(self, view, tables, usual),
            Page::Group(id) => group::draw_summary(self, id),
            // On a low screen, a long list has more use for the room.
            _ if height < 2 * CHARTED_HEIGHT_MIN
                && (tables.len() > 1 || tables[0].length > SHORT_LIST_ROWS) => {}
            Page::Topics | Page::Clients => self.cards(overview::traffic(data).into(), usual),
            Page::Groups => {
                self.cards(vec![overview::lag(data), overview::rebalances(data)], usual)
            }
            _ => {}
        }
    }

    /// A box at the top, which never takes more than half.
    fn notice(&mut self, title: &str, state: Span<'static>, facts: &Facts) {
        let lines = fact_lines(facts, self.area.width);
        let height = (lines.len() + 2).min(usize::from(self.area.height / 2)) as u16;
        boxed(panel(title).title(state), lines, take_top(&mut self.area, height), self.buffer);
    }

    fn cards(&mut self, cards: Vec<Card>, height: u16) {
        draw_cards(cards, self.is_zoomed_out, take_top(&mut self.area, height), self.buffer);
    }
}
