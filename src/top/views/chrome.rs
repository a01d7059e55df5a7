//! What surrounds every page: the header, the tabs, alarms, the hint bar and the help.

use ratatui::prelude::*;
use ratatui::widgets::Clear;

use crate::top::format::{Unit, clip, safe, short_member, wrap};
use crate::top::look::*;
use crate::top::state::{App, Page, Sheet, TABS};
use crate::top::table::Facts;
use crate::top::widgets::{boxed, fact_lines, panel, take_top};

/// A busy broker surveys its shards as seldom as every 30 seconds.
const SURVEY_LATE_S: f64 = 45.0;
const BANNER_ROWS_MAX: usize = 3;
const SHEET_WIDTH_MAX: u16 = 110;

pub fn help() -> Facts {
    let keys = [
        ("1-8  Tab", "Go to a view, or to the next. Shift-Tab goes back."),
        ("↑ ↓  j k", "Move. PgUp and PgDn move a page; g and G go to the ends."),
        ("← →  h l", "Go to another table of this view."),
        ("Enter", "Open the row: a topic, a partition, a group, its details."),
        ("Esc", "Clear the filter, or go back."),
        ("/", "Filter by any text in a row, or by a partition or offset."),
        ("s  S", "Sort by the next or the previous column."),
        ("r", "Reverse the order."),
        ("o", "In Groups, open the record that a member is stuck on."),
        ("f  Space", "Freeze the figures, or let them run again."),
        ("w", "Scroll through the last week. [ and ] move six hours."),
        ("z", "Zoom the charts out to ten minutes or the week, or back in."),
        ("?", "Show this help."),
        ("q  Ctrl-C", "Quit."),
        ("", ""),
        (
            "Charts",
            "The newest is at the right. The frame gives the time that a chart spans and its highest value. Sizes are in powers of 1000.",
        ),
    ];
    keys.map(|(key, action)| (key, action.to_owned())).into()
}

fn name(page: &Page) -> String {
    match page {
        Page::Topic(name) | Page::Group(name) => safe(name),
        Page::Member(_, id) => safe(short_member(id)),
        Page::Records(target) => {
            let from = target.from.map_or("live".into(), |offset| format!("from offset {offset}"));
            format!("{}-{} {from}", safe(&target.topic), target.partition)
        }
        tab => format!("{tab:?}"),
    }
}

/// Takes its rows from the top of `area`.
pub fn draw_header(app: &App, area: &mut Rect, buffer: &mut Buffer) {
    draw_identity(app, take_top(area, 1), buffer);
    tabs(app, area.width).render(take_top(area, 1), buffer);
    for (text, style) in banners(app) {
        let (text, columns) = (safe(text), usize::from(area.width) - 2);
        for line in wrap(&text, columns).into_iter().take(BANNER_ROWS_MAX) {
            Line::styled(format!(" {line}"), style).render(take_top(area, 1), buffer);
        }
    }
    if let [earlier @ .., last] = app.place.trail()
        && !earlier.is_empty()
    {
        let steps = earlier.iter().map(|view| format!(" {} ›", clip(&name(&view.page), 24)));
        let here = Span::styled(format!(" {}", name(&last.page)), STRONG);
        (Line::from_iter(steps.map(|step| Span::styled(step, FAINT))) + here)
            .render(take_top(area, 1), buffer);
    }
}

fn draw_identity(app: &App, row: Rect, buffer: &mut Buffer) {
    let data = app.figures.shown();
    let status = &data.status;
    let state = match app.figures.staleness() {
        Some(_) => Span::styled(" STALE ", ALARM),
        None if app.figures.is_frozen() => Span::styled(" FROZEN ", NOTICE),
        None => Span::styled("● live", GOOD),
    };
    let mut left = Line::from(Span::styled(" weirlog ", ACCENT.bold()));
    if status.time_ms == 0 {
        return left.render(row, buffer);
    }
    let right = Line::from(state)
        + Span::raw(format!(" {} ", Unit::Clock.show(data.local(status.time_ms))));
    left += Span::styled(safe(&status.version), FAINT);
    let parts = [
        status.listeners.first().map_or("no listener".into(), ToString::to_string),
        format!("up {}", Unit::Seconds.show(status.uptime_s as f64)),
        status.config.profile.clone(),
        status.io.clone(),
        format!("{} stored", Unit::Bytes.show(status.totals.stored_bytes as f64)),
        format!("{} resident", Unit::Bytes.show(status.process.resident_bytes as f64)),
        format!("pid {}", status.pid),
    ];
    for part in parts.map(safe) {
        if left.width() + part.len() + 4 + right.width() > usize::from(row.width) {
            break;
        }
        left.extend([Span::styled(" · ", FAINT), part.into()]);
    }
    left.render(row, buffer);
    right.right_aligned().render(row, buffer);
}

fn tabs(app: &App, width: u16) -> Line<'static> {
    let mut line = Line::default();
    for (index, page) in TABS.iter().enumerate() {
        let (digit, name) = (index + 1, name(page));
        let follows_open = index == app.place.tab + 1;
        if index == app.place.tab {
            line += Span::styled(format!(" {digit} {name} "), SELECTED);
        } else {
            // On a narrow screen, neighbours share the space between them.
            let space = if follows_open && width < 90 { "" } else { " " };
            line += Span::styled(format!("{space}{digit}"), ACCENT);
            match width {
                90.. => line += Span::raw(format!(" {name} ")),
                76.. => line += Span::raw(format!(" {name}")),
                _ => {}
            }
        }
    }
    line
}

/// What must be seen on every page.
fn banners(app: &App) -> Vec<(String, Style)> {
    let data = app.figures.shown();
    let (config, mut banners) = (&data.status.config, Vec::new());
    let survey_age = data.age(data.status.surveyed_ms);
    if let Some(cause) = app.figures.staleness() {
        let age = Unit::Seconds.show(app.figures.silent_s as f64);
        banners.push((
            format!("STALE: no answer from the broker for {age} ({cause}). Reconnecting…"),
            ALARM,
        ));
    } else if survey_age > SURVEY_LATE_S && data.status.surveyed_ms > 0 {
        let age = Unit::Seconds.show(survey_age);
        banners.push((format!("STALE: topics, groups and clients are as of {age} ago."), NOTICE));
    }
    if let Some(error) = &config.error {
        banners.push((format!("BAD CONFIG, not applied: {error}"), ALARM));
    }
    if !config.needs_restart.is_empty() {
        banners.push((format!("RESTART to apply: {}", config.needs_restart.join(", ")), NOTICE));
    }
    banners
}

/// The keys that do something here, the most useful first.
fn hints(app: &App) -> Vec<(&'static str, &'static str)> {
    let (view, data) = (app.place.view(), app.figures.shown());
    if app.sheet.is_some() {
        return vec![("↑↓", "scroll"), ("Esc", "close")];
    }
    let tables = super::tables(&view.page, data);
    let table = tables.get(view.pane);
    let can_go_back = app.place.trail().len() > 1 || !view.tables[view.pane].filter.is_empty();
    let all = [
        (super::stuck_record(view, data).is_ok(), "o", "stuck record"),
        (table.is_none(), "1-8", "views"),
        (table.is_none(), "Enter", "advice"),
        (matches!(view.page, Page::Overview | Page::Events), "w", "week"),
        (app.shows_week() && view.pane == 0, "[]", "6 hours"),
        (app.shows_week(), "z", if app.is_zoomed_out { "zoom in" } else { "zoom out" }),
        (table.is_some_and(|table| table.page.is_some()), "Enter", "open"),
        (
            table.is_some_and(|table| table.page.is_none() && table.facts.is_some()),
            "Enter",
            "details",
        ),
        (can_go_back, "Esc", "back"),
        (tables.len() > 1, "←→", "table"),
        (table.is_some(), "/", "filter"),
        (table.is_some(), "s", "sort"),
        (true, "f", if app.figures.is_frozen() { "resume" } else { "freeze" }),
        (
            matches!(
                view.page,
                Page::Overview | Page::Disks | Page::Shards | Page::Topics | Page::Groups
            ),
            "z",
            if app.is_zoomed_out { "zoom in" } else { "zoom out" },
        ),
        (table.is_some(), "r", "reverse"),
        (true, "Tab", "next view"),
    ];
    all.into_iter().filter(|hint| hint.0).map(|(_, key, action)| (key, action)).collect()
}

pub fn draw_hints(app: &App, row: Rect, buffer: &mut Buffer) {
    let hint = |(key, action): (&str, &str)| {
        [Span::styled(format!(" {key}"), ACCENT.bold()), Span::raw(format!(" {action} "))]
    };
    let (view, mut left) = (app.place.view(), Line::default());
    let mut always = vec![("?", "help"), ("q", "quit")];
    if app.is_filtering {
        always = vec![("Enter", "keep"), ("Esc", "clear")];
    } else if app.sheet.is_some() {
        always.clear();
    }
    let right = Line::from_iter(always.into_iter().flat_map(hint));
    if app.is_filtering {
        let typed = safe(&view.tables[view.pane].filter);
        left.extend([Span::styled(" /", ACCENT.bold()), typed.into(), Span::styled(" ", SELECTED)]);
    } else if let Some(notice) = app.notice {
        left += Span::styled(format!(" {notice} "), NOTICE);
    } else {
        for spans in hints(app).into_iter().map(hint) {
            if left.width() + spans[0].width() + spans[1].width() + right.width()
                > usize::from(row.width)
            {
                break;
            }
            left.extend(spans);
        }
    }
    right.right_aligned().render(row, buffer);
    left.render(row, buffer);
}

pub fn draw_sheet(sheet: &mut Sheet, page: Rect, buffer: &mut Buffer) {
    let width = page.width.min(SHEET_WIDTH_MAX);
    let mut lines = fact_lines(&sheet.facts, width);
    let height = (lines.len() + 2).min(usize::from(page.height));
    let hidden = lines.len() + 2 - height;
    sheet.scroll = sheet.scroll.min(hidden);
    let mut block = panel(sheet.title).border_style(ACCENT);
    if sheet.scroll < hidden {
        block = block.title_bottom(Line::from(" more ↓ ").right_aligned());
    }
    let area = page.centered(Constraint::Length(width), Constraint::Length(height as u16));
    buffer.set_style(page, FAINT.not_bold().fg(Color::Reset).bg(Color::Reset));
    Clear.render(area, buffer);
    boxed(block, lines.split_off(sheet.scroll.min(lines.len())), area, buffer);
}
