//! A table's columns over borrowed rows, and the user's filter, order and place in it.
//!
//! A cell is a raw value until it is drawn, so only the visible rows are ever formatted.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::rc::Rc;

use ratatui::style::Style;

use super::format::Unit;
use super::look::PLAIN;
use super::state::Page;

/// What a row is known by, wherever it moves.
pub type Key<'a> = (&'a str, i64);
/// Labelled paragraphs.
pub type Facts = Vec<(&'static str, String)>;
type OfRow<'a, T> = Box<dyn Fn(usize) -> T + 'a>;

pub enum Value<'a> {
    Missing,
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    Number(f64, Unit),
    /// A percentage.
    Meter(f64),
    Trend(&'a [i64]),
}

pub struct Cell<'a>(pub Value<'a>, pub Style);

pub fn text<'a>(text: impl Into<Cow<'a, str>>) -> Cell<'a> {
    Cell(Value::Text(text.into()), PLAIN)
}

pub fn number<'a>(unit: Unit, value: impl Into<Option<f64>>) -> Cell<'a> {
    Cell(value.into().map_or(Value::Missing, |value| Value::Number(value, unit)), PLAIN)
}

pub fn meter<'a>(percent: f64) -> Cell<'a> {
    Cell(Value::Meter(percent), PLAIN)
}

impl Cell<'_> {
    pub fn styled(self, style: Style) -> Self {
        Cell(self.0, style)
    }

    pub fn styled_if(self, applies: bool, style: Style) -> Self {
        if applies { self.styled(style) } else { self }
    }
}

impl Value<'_> {
    fn size(&self) -> f64 {
        match self {
            Value::Number(value, _) | Value::Meter(value) => *value,
            Value::Trend([first, .., last]) => *last as f64 - *first as f64,
            _ => f64::NEG_INFINITY,
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Value::Text(text) => text.as_bytes(),
            Value::Bytes(bytes) => bytes,
            _ => &[],
        }
    }

    fn compare(&self, other: &Value) -> Ordering {
        let [ours, theirs] =
            [self, other].map(|value| value.bytes().iter().map(u8::to_ascii_lowercase));
        self.size().total_cmp(&other.size()).then_with(|| ours.cmp(theirs))
    }
}

pub struct Column<'a> {
    pub title: &'static str,
    pub width_min: u16,
    /// Such a column is set to the right, and sorts its largest first.
    pub is_numeric: bool,
    /// Such columns give way on a narrow screen, the last one first.
    pub is_optional: bool,
    pub cell: OfRow<'a, Cell<'a>>,
}

pub struct Table<'a> {
    pub title: &'static str,
    /// What to say when it has no rows.
    pub empty: Cow<'a, str>,
    pub length: usize,
    pub columns: Vec<Column<'a>>,
    /// The order until the user picks another. `None` is that of the rows.
    pub sort: Option<Sort>,
    pub key: OfRow<'a, Key<'a>>,
    pub facts: Option<OfRow<'a, Facts>>,
    /// Where Enter leads.
    pub page: Option<OfRow<'a, Page>>,
}

pub struct Builder<'a, T> {
    rows: Rc<[T]>,
    table: Table<'a>,
}

impl<'a> Table<'a> {
    pub fn of<T: Copy + 'a>(
        title: &'static str,
        rows: impl IntoIterator<Item = T>,
        key: impl Fn(T) -> Key<'a> + 'a,
    ) -> Builder<'a, T> {
        let rows: Rc<[T]> = rows.into_iter().collect();
        let (length, key, columns) = (rows.len(), of_row(&rows, key), Vec::new());
        let (empty, sort, facts, page) = (Cow::Borrowed(""), None, None, None);
        Builder { rows, table: Table { title, empty, length, columns, sort, key, facts, page } }
    }
}

fn of_row<'a, T: Copy + 'a, R>(rows: &Rc<[T]>, get: impl Fn(T) -> R + 'a) -> OfRow<'a, R> {
    let rows = rows.clone();
    Box::new(move |row| get(rows[row]))
}

impl<'a, T: Copy + 'a> Builder<'a, T> {
    pub fn left(
        mut self,
        title: &'static str,
        width_min: u16,
        cell: impl Fn(T) -> Cell<'a> + 'a,
    ) -> Self {
        let (cell, is_numeric, is_optional) = (of_row(&self.rows, cell), false, false);
        self.table.columns.push(Column { title, width_min, is_numeric, is_optional, cell });
        self
    }

    pub fn right(
        self,
        title: &'static str,
        width_min: u16,
        cell: impl Fn(T) -> Cell<'a> + 'a,
    ) -> Self {
        self.left(title, width_min, cell).with_last(|column| column.is_numeric = true)
    }

    /// This and the next apply to the column added last.
    pub fn optional(self) -> Self {
        self.optional_if(true)
    }

    pub fn optional_if(self, applies: bool) -> Self {
        self.with_last(|column| column.is_optional = applies)
    }

    pub fn largest_first(mut self) -> Self {
        self.table.sort = Some(Sort { column: self.table.columns.len() - 1, is_descending: true });
        self
    }

    fn with_last(mut self, change: impl FnOnce(&mut Column<'a>)) -> Self {
        self.table.columns.last_mut().map(change);
        self
    }

    pub fn facts(mut self, facts: impl Fn(T) -> Facts + 'a) -> Self {
        self.table.facts = Some(of_row(&self.rows, facts));
        self
    }

    pub fn opens(mut self, page: impl Fn(T) -> Page + 'a) -> Self {
        self.table.page = Some(of_row(&self.rows, page));
        self
    }

    pub fn or_else(self, empty: impl Into<Cow<'a, str>>) -> Table<'a> {
        Table { empty: empty.into(), ..self.table }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sort {
    pub column: usize,
    pub is_descending: bool,
}

#[derive(Clone, Default)]
pub struct TableState {
    pub filter: String,
    sort: Option<Sort>,
    /// `None` stays on the first row, whichever that is.
    selected: Option<(String, i64)>,
    /// Where the selection was last seen, in case its row goes.
    place: usize,
    /// The first visible place, and how many were visible.
    pub top: usize,
    pub page_rows: usize,
}

/// The rows that pass the filter, in order, and the selection's place among them.
pub struct Arranged {
    pub rows: Vec<usize>,
    pub place: usize,
}

impl Arranged {
    pub fn selected(&self) -> Option<usize> {
        self.rows.get(self.place).copied()
    }
}

impl TableState {
    pub fn sort(&self, table: &Table) -> Option<Sort> {
        self.sort.or(table.sort)
    }

    pub fn arrange(&mut self, table: &Table) -> Arranged {
        let needle = self.filter.trim().to_lowercase();
        let wanted_number = needle.parse::<f64>().ok();
        let matches = |value: Value| match value {
            Value::Number(number, Unit::Exact) => Some(number) == wanted_number,
            other => String::from_utf8_lossy(other.bytes()).to_lowercase().contains(&needle),
        };
        let passes = |&row: &usize| {
            needle.is_empty() || table.columns.iter().any(|column| matches((column.cell)(row).0))
        };
        let mut rows: Vec<usize> = (0..table.length).filter(passes).collect();
        if let Some(Sort { column, is_descending }) = self.sort(table) {
            let cell = &table.columns[column].cell;
            let values: Vec<_> = (0..table.length).map(|row| cell(row).0).collect();
            rows.sort_by(|&a, &b| {
                let order = values[a].compare(&values[b]);
                if is_descending { order.reverse() } else { order }
            });
        }
        let found = self.selected.as_ref().map_or(Some(0), |(name, number)| {
            rows.iter().position(|&row| (table.key)(row) == (name.as_str(), *number))
        });
        if let Some(last) = rows.len().checked_sub(1) {
            self.place = found.unwrap_or(self.place.min(last));
        }
        Arranged { rows, place: self.place }
    }

    /// Moves the selection, and ties it to the row that it lands on.
    pub fn step(&mut self, table: &Table, by: isize) {
        let Arranged { rows, place } = self.arrange(table);
        let Some(last) = rows.len().checked_sub(1) else { return };
        self.place = place.saturating_add_signed(by).min(last);
        let (name, number) = (table.key)(rows[self.place]);
        self.selected = Some((name.to_owned(), number));
    }

    pub fn go_to_top(&mut self) {
        self.selected = None;
    }

    pub fn sort_by_next(&mut self, table: &Table, by: isize) {
        let before =
            self.sort(table).map_or(if by > 0 { -1 } else { 0 }, |sort| sort.column as isize);
        let column = (before + by).rem_euclid(table.columns.len() as isize) as usize;
        self.sort = Some(Sort { column, is_descending: table.columns[column].is_numeric });
    }

    pub fn reverse(&mut self, table: &Table) {
        let sort = self.sort(table).unwrap_or(Sort { column: 0, is_descending: false });
        self.sort = Some(Sort { is_descending: !sort.is_descending, ..sort });
    }
}
