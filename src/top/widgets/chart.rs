//! Charts, sparklines and meters.

use ratatui::prelude::*;

use super::panel;
use crate::top::format::{Unit, clip, safe, width};
use crate::top::look::{FAINT, STRONG, pressure};

/// The top of a chart is this far above its peak, so that a steady load is not a solid block.
const HEADROOM: f64 = 1.25;
/// Braille dots from the bottom up, for the left and the right half of a cell.
const DOTS: [[u32; 4]; 2] = [[0x40, 0x04, 0x02, 0x01], [0x80, 0x20, 0x10, 0x08]];

/// A figure as it is now, above its history.
pub struct Card {
    title: String,
    colour: Color,
    unit: Unit,
    /// Oldest first.
    series: Vec<f64>,
    /// From one value to the next.
    step_s: u32,
    /// Which of two values stays when they are merged.
    worse: fn(f64, f64) -> f64,
    /// The chart reaches at least this high.
    ceiling: f64,
    headline: Line<'static>,
    note: String,
}

impl Card {
    /// `series` has a value for each second. The headline is the latest.
    pub fn new(title: impl Into<String>, colour: Color, unit: Unit, series: Vec<f64>) -> Card {
        let latest = series.last().map_or("-".into(), |&value| unit.show(value));
        let (title, headline) = (title.into(), Span::styled(latest, STRONG).into());
        let (step_s, worse, note) = (1, f64::max, String::new());
        Card { title, colour, unit, series, step_s, worse, ceiling: 0.0, headline, note }
    }

    pub fn every(self, step_s: u32) -> Card {
        Card { step_s, ..self }
    }

    pub fn showing_lows(self) -> Card {
        Card { worse: f64::min, ..self }
    }

    pub fn headline(self, text: String, style: Style) -> Card {
        Card { headline: Span::styled(text, style.bold()).into(), ..self }
    }

    pub fn note(self, note: impl AsRef<[u8]>) -> Card {
        Card { note: safe(note), ..self }
    }

    pub fn up_to(self, ceiling: f64) -> Card {
        Card { ceiling, ..self }
    }

    pub fn draw(self, is_zoomed_out: bool, area: Rect, buffer: &mut Buffer) {
        let mut inside = area.inner(Margin::new(1, 1));
        let slots = usize::from(inside.width).max(1) * 2;
        let merged = if is_zoomed_out { self.series.len().div_ceil(slots).max(1) } else { 1 };
        let values = peaks(&self.series, merged, slots, self.worse);
        let peak = values.iter().copied().fold(0.0, f64::max);

        let span =
            format!(" {} ", Unit::Seconds.show((slots * merged) as f64 * f64::from(self.step_s)));
        let top = format!(" max {} ", self.unit.show(peak));
        let mut block = panel(&self.title);
        if width(&span) + width(&top) <= usize::from(inside.width) {
            block = block.title_bottom(span);
        }
        block.title_bottom(Line::from(top).right_aligned()).render(area, buffer);

        let columns = usize::from(inside.width.saturating_sub(1));
        let mut line = |line: Line| {
            let row = super::take_top(&mut inside, 1);
            line.render(Rect { x: row.x + 1, width: columns as u16, ..row }, buffer);
        };
        let note = Span::styled(clip(&self.note, columns), FAINT);
        if self.headline.width() + 2 + note.width() <= columns && columns >= 36
            || self.note.is_empty()
        {
            line(self.headline + Span::raw("  ") + note);
        } else {
            line(self.headline);
            line(note.into());
        }
        plot(&values, self.ceiling.max(peak * HEADROOM), self.colour, inside, buffer);
    }
}

/// Side by side.
pub fn draw_cards(cards: Vec<Card>, is_zoomed_out: bool, area: Rect, buffer: &mut Buffer) {
    let places = Layout::horizontal(cards.iter().map(|_| Constraint::Fill(1))).split(area);
    for (card, &place) in cards.into_iter().zip(places.iter()) {
        card.draw(is_zoomed_out, place, buffer);
    }
}

/// The worst of each `merged` values, for the last `slots` of those. A spike is never averaged away.
fn peaks(series: &[f64], merged: usize, slots: usize, worse: fn(f64, f64) -> f64) -> Vec<f64> {
    let worst = |run: &[f64]| run.iter().copied().reduce(worse).unwrap_or(0.0).max(0.0);
    series.rchunks(merged).take(slots).rev().map(worst).collect()
}

/// A filled chart with two values in each column and the latest at the right.
fn plot(values: &[f64], ceiling: f64, colour: Color, area: Rect, buffer: &mut Buffer) {
    let dots = f64::from(area.height) * 4.0;
    for (pair, x) in values.rchunks(2).zip((area.left()..area.right()).rev()) {
        let is_zero = pair.iter().all(|&value| value <= 0.0);
        // Zero is a faint line, which tells it from a time before the history began.
        let height =
            |value: f64| if value > 0.0 { (value / ceiling * dots).ceil() as usize } else { 1 };
        for (row, y) in (area.top()..area.bottom()).rev().enumerate() {
            let halves = pair.iter().rev().zip(DOTS.iter().rev());
            let lit = halves
                .flat_map(|(&value, half)| half.iter().take(height(value).saturating_sub(row * 4)));
            if let Some(symbol) =
                char::from_u32(0x2800 + lit.sum::<u32>()).filter(|&c| c != '\u{2800}')
            {
                buffer[(x, y)].set_char(symbol).set_style(if is_zero {
                    FAINT
                } else {
                    colour.into()
                });
            }
        }
    }
}

/// All of `series` in at most `columns`, with the latest at the right.
pub fn sparkline(series: &[i64], columns: usize) -> String {
    const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    let series: Vec<f64> = series.iter().map(|&value| value as f64).collect();
    let values = peaks(&series, series.len().div_ceil(columns.max(1)).max(1), columns, f64::max);
    let peak = values.iter().copied().fold(1.0, f64::max);
    let bars: String =
        values.iter().map(|value| BARS[(value / peak * 6.0).round() as usize]).collect();
    format!("{bars:>columns$}")
}

/// A bar and its percentage. Without a colour of its own, it reddens as it fills.
pub fn meter(percent: f64, colour: Option<Color>, columns: usize) -> Line<'static> {
    let length = columns.saturating_sub(5);
    let filled = ((percent / 100.0 * length as f64).round() as usize).min(length);
    Line::from(vec![
        Span::styled("■".repeat(filled), colour.map_or(pressure(percent), Style::from)),
        Span::styled("·".repeat(length - filled), FAINT),
        Span::raw(format!("{:>5}", Unit::Percent.show(percent))),
    ])
}
