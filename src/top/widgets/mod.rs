//! The parts that every view is drawn from.

pub mod chart;
pub mod table;

use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, Padding, Paragraph};

use super::format::{safe, width, wrap};
use super::look::{ACCENT, FAINT, STRONG};
use super::table::Facts;

/// A frame with a title.
pub fn panel(title: &str) -> Block<'static> {
    frame().title(Span::styled(format!(" {} ", safe(title)), STRONG.not_dim()))
}

pub fn frame() -> Block<'static> {
    Block::bordered().border_type(BorderType::Rounded).border_style(FAINT)
}

/// Draws `lines` in `block`, with a margin of one column.
pub fn boxed(block: Block, lines: Vec<Line>, area: Rect, buffer: &mut Buffer) {
    Paragraph::new(lines).block(block.padding(Padding::horizontal(1))).render(area, buffer);
}

/// Labels beside their wrapped text, for a box that is `box_width` wide.
pub fn fact_lines(facts: &Facts, box_width: u16) -> Vec<Line<'static>> {
    let indent = facts.iter().map(|(label, _)| width(label) + 2).max().unwrap_or(0);
    let columns = usize::from(box_width).saturating_sub(indent + 4);
    let mut lines = Vec::new();
    for (label, text) in facts {
        let labels = std::iter::once(*label).chain(std::iter::repeat(""));
        for (label, part) in labels.zip(wrap(&safe(text), columns)) {
            let label = Span::styled(format!("{label:indent$}"), ACCENT);
            lines.push(Line::from(vec![label, part.to_owned().into()]));
        }
    }
    lines
}

/// Cuts `height` rows off the top of `area`.
pub fn take_top(area: &mut Rect, height: u16) -> Rect {
    let top = Rect { height: height.min(area.height), ..*area };
    (area.y, area.height) = (top.bottom(), area.height - top.height);
    top
}

pub fn take_bottom(area: &mut Rect, height: u16) -> Rect {
    let rest = take_top(area, area.height.saturating_sub(height));
    std::mem::replace(area, rest)
}
