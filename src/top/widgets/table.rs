//! Draws the visible rows of a table, and a page's tables together.

use ratatui::prelude::*;
use ratatui::widgets::Block;

use super::{boxed, chart, fact_lines, frame, panel, take_bottom, take_top};
use crate::text::clipped;
use crate::top::format::{Unit, clip, safe, width, wrap};
use crate::top::look::{ACCENT, FAINT, NOTICE, SELECTED, STRONG};
use crate::top::state::View;
use crate::top::table::{Arranged, Cell, Column, Table, TableState, Value};

/// A frame and a heading.
const FRAME_ROWS: usize = 3;
/// A page's tables are stacked if each can have this many rows, and else shown one at a time.
const STACKED_ROWS_MIN: usize = 6;
const GRAPHIC_WIDTH_MAX: usize = 30;
const GAP_MAX: usize = 6;
/// More of a text than this cannot be on screen.
const CELL_BYTES_MAX: usize = 1024;

/// A page's tables, above the facts of the selected row.
pub fn draw_panes(tables: &[Table], view: &mut View, mut area: Rect, buffer: &mut Buffer) {
    let arranged: Vec<_> =
        tables.iter().zip(&mut view.tables).map(|(table, state)| state.arrange(table)).collect();
    let Some(focused) = tables.get(view.pane) else { return };
    if let (Some(facts), Some(row)) = (&focused.facts, arranged[view.pane].selected()) {
        draw_facts(fact_lines(&facts(row), area.width), focused.length, &mut area, buffer);
    }
    let needs: Vec<_> = tables.iter().map(|table| table.length.max(1) + FRAME_ROWS).collect();
    let least: usize = needs.iter().map(|need| *need.min(&(STACKED_ROWS_MIN + FRAME_ROWS))).sum();
    let is_stacked = least <= usize::from(area.height);
    let heights = share_out(&needs, usize::from(area.height));
    for (pane, (table, rows)) in tables.iter().zip(&arranged).enumerate() {
        let (state, has_focus) = (&mut view.tables[pane], pane == view.pane);
        if is_stacked {
            let is_last = pane + 1 == tables.len();
            let place = take_top(&mut area, if is_last { u16::MAX } else { heights[pane] as u16 });
            let block = frame().title(title(table, has_focus, false));
            draw(table, state, rows, has_focus, block, place, buffer);
        } else if has_focus {
            let titles = tables.iter().enumerate();
            let titles = titles.map(|(other, table)| title(table, other == pane, tables.len() > 1));
            draw(table, state, rows, true, titles.fold(frame(), Block::title), area, buffer);
        }
    }
}

/// Takes from the bottom of `area` what a table of `rows` leaves over, or up to two fifths.
fn draw_facts(lines: Vec<Line>, rows: usize, area: &mut Rect, buffer: &mut Buffer) {
    let height = usize::from(area.height);
    let room = (height * 2 / 5).max(height.saturating_sub(rows + FRAME_ROWS).min(height * 3 / 5));
    if room >= 3 {
        let mut block = panel("Selected");
        if lines.len() + 2 > room {
            block = block.title_bottom(Line::from(" more… ").right_aligned());
        }
        let place = take_bottom(area, room.min(lines.len() + 2) as u16);
        boxed(block, lines, place, buffer);
    }
}

/// The first rows of a table that takes no keys.
pub fn draw_glance(table: &Table, area: Rect, buffer: &mut Buffer) {
    let mut state = TableState::default();
    let rows = state.arrange(table);
    draw(table, &mut state, &rows, false, panel(table.title), area, buffer);
}

/// Gives each its need if there is room, and else an even share of what the smaller leave.
fn share_out(needs: &[usize], mut room: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..needs.len()).collect();
    order.sort_by_key(|&index| needs[index]);
    let mut shares = vec![0; needs.len()];
    for (served, index) in order.into_iter().enumerate() {
        shares[index] = needs[index].min(room / (needs.len() - served));
        room -= shares[index];
    }
    shares
}

fn title(table: &Table, has_focus: bool, is_tab: bool) -> Span<'static> {
    let style = match (has_focus, is_tab) {
        (true, true) => SELECTED,
        (true, false) => ACCENT.bold(),
        (false, true) => Style::new(),
        (false, false) => STRONG,
    };
    Span::styled(format!(" {} ", table.title), style.not_dim())
}

fn draw(
    table: &Table,
    state: &mut TableState,
    arranged: &Arranged,
    has_focus: bool,
    block: Block,
    area: Rect,
    buffer: &mut Buffer,
) {
    let Arranged { rows, place } = arranged;
    let block = annotate(block, table, state, arranged, has_focus);
    if rows.is_empty() {
        let why = if table.length == 0 {
            &table.empty
        } else {
            "Nothing matches. Esc clears the filter."
        };
        let why = safe(why);
        let lines = wrap(&why, usize::from(area.width.saturating_sub(4)));
        return boxed(block, lines.into_iter().map(Line::raw).collect(), area, buffer);
    }
    let mut inside = block.inner(area);
    block.render(area, buffer);
    let heading = take_top(&mut inside, 1);
    state.page_rows = usize::from(inside.height).max(1);
    state.top = state.top.min(rows.len().saturating_sub(state.page_rows));
    state.top = state.top.clamp((place + 1).saturating_sub(state.page_rows), *place);

    let visible = &rows[state.top..rows.len().min(state.top + usize::from(inside.height))];
    let (sort, mut x) = (state.sort(table), inside.x + 1);
    for (index, cells, columns) in
        lay_out(table, visible, usize::from(inside.width.saturating_sub(2)))
    {
        let column = &table.columns[index];
        let alignment = if column.is_numeric { Alignment::Right } else { Alignment::Left };
        let mut put = |line: Line, y| {
            let place = Rect::new(x, y, columns as u16, 1).intersection(heading.union(inside));
            line.alignment(alignment).render(place, buffer);
        };
        let heading_text = match sort.filter(|sort| sort.column == index) {
            Some(sort) => Span::styled(
                format!("{}{}", column.title, arrow(sort.is_descending)),
                ACCENT.bold(),
            ),
            None => Span::styled(column.title, STRONG),
        };
        put(heading_text.into(), heading.y);
        cells.iter().zip(inside.y..).for_each(|(cell, y)| put(show(cell, columns), y));
        x = x.saturating_add(columns as u16 + 1 + u16::from(is_followed_by_text(table, index)));
    }
    if has_focus && !inside.is_empty() {
        let row = Rect { y: inside.y + (place - state.top) as u16, height: 1, ..inside };
        buffer.set_style(row, SELECTED);
        buffer[row.as_position()].set_char('›');
    }
}

fn arrow(is_descending: bool) -> char {
    if is_descending { '▼' } else { '▲' }
}

/// Writes the filter, the order and the place in the frame.
fn annotate<'a>(
    mut block: Block<'a>,
    table: &Table,
    state: &TableState,
    arranged: &Arranged,
    has_focus: bool,
) -> Block<'a> {
    let count = arranged.rows.len();
    if !state.filter.is_empty() {
        let filter = format!(" /{}: {count} of {} ", safe(&state.filter), table.length);
        block = block.title_bottom(Span::styled(filter, NOTICE.not_dim()));
    }
    let order = state.sort(table).map_or(String::new(), |sort| {
        format!(
            " by {} {} ·",
            table.columns[sort.column].title.to_lowercase(),
            arrow(sort.is_descending)
        )
    });
    let place = match count {
        0 => return block,
        _ if has_focus => format!("{order} {} of {count} ", arranged.place + 1),
        _ => format!(" {count} in all "),
    };
    block.title_bottom(Line::from(place).right_aligned())
}

/// A number needs more air before a text than before another number.
fn is_followed_by_text(table: &Table, index: usize) -> bool {
    table.columns.get(index + 1).is_some_and(|next| !next.is_numeric)
}

/// For each column that fits in `room`: its index, its visible cells and its width.
fn lay_out<'a>(
    table: &Table<'a>,
    rows: &[usize],
    room: usize,
) -> Vec<(usize, Vec<Cell<'a>>, usize)> {
    let least = |column: &Column| usize::from(column.width_min);
    let used = |shown: &[usize]| {
        let each = |&index: &usize| {
            least(&table.columns[index]) + 1 + usize::from(is_followed_by_text(table, index))
        };
        shown.iter().map(each).sum::<usize>().saturating_sub(1)
    };
    let mut shown: Vec<usize> = (0..table.columns.len()).collect();
    while used(&shown) > room && shown.len() > 1 {
        let optional = shown.iter().rposition(|&index| table.columns[index].is_optional);
        shown.remove(optional.unwrap_or(shown.len() - 1));
    }
    let cells: Vec<Vec<_>> = shown
        .iter()
        .map(|&index| rows.iter().map(|&row| (table.columns[index].cell)(row)).collect())
        .collect();
    let wish = |(&index, cells): (&usize, &Vec<Cell>)| {
        let widest = cells.iter().map(|cell| match cell.0 {
            Value::Meter(_) | Value::Trend(_) => GRAPHIC_WIDTH_MAX,
            _ => width(&words(&cell.0)),
        });
        widest.max().unwrap_or(0).saturating_sub(least(&table.columns[index]))
    };
    let spare = room.saturating_sub(used(&shown));
    let extras = share_out(&shown.iter().zip(&cells).map(wish).collect::<Vec<_>>(), spare);
    let gap = ((spare - extras.iter().sum::<usize>()) / shown.len()).min(GAP_MAX);
    let column = |((index, cells), extra): ((usize, _), usize)| {
        (index, cells, (least(&table.columns[index]) + extra + gap).min(room))
    };
    shown.into_iter().zip(cells).zip(extras).map(column).collect()
}

fn words(value: &Value) -> String {
    match value {
        Value::Text(text) => safe(clipped(text, CELL_BYTES_MAX)),
        Value::Bytes(bytes) => safe(&bytes[..bytes.len().min(CELL_BYTES_MAX)]),
        Value::Number(number, unit) => unit.show(*number),
        _ => "-".into(),
    }
}

fn show(Cell(value, style): &Cell, columns: usize) -> Line<'static> {
    let style = match value {
        Value::Meter(percent) => return chart::meter(*percent, style.fg, columns),
        Value::Trend(series) => {
            return Span::styled(chart::sparkline(series, columns), *style).into();
        }
        Value::Missing => FAINT,
        Value::Number(0.0, unit) if *unit != Unit::Exact => FAINT,
        _ => *style,
    };
    Span::styled(clip(&words(value), columns), style).into()
}
