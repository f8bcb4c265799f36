//! Aligned columns that fit the terminal.

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::ui::{DIM, PLAIN, harmless};
use crate::host::terminal;

const GAP: usize = 2;

pub struct Cell(String, Style);

pub fn cell(text: impl std::fmt::Display) -> Cell {
    styled(text, PLAIN)
}

pub fn styled(text: impl std::fmt::Display, style: Style) -> Cell {
    Cell(harmless(text).replace('\n', " "), style)
}

/// What to give up, in order, until a table fits: a column, and its width then. At 0 it is left out.
pub type Concessions<'a> = &'a [(&'a str, usize)];

pub fn render(headings: &[&str], rows: Vec<Vec<Cell>>, concessions: Concessions) -> String {
    let from_environment = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    render_within(
        terminal::width().or(from_environment).unwrap_or(usize::MAX),
        headings,
        rows,
        concessions,
    )
}

fn render_within(
    limit: usize,
    headings: &[&str],
    mut rows: Vec<Vec<Cell>>,
    concessions: Concessions,
) -> String {
    rows.insert(0, headings.iter().map(|heading| styled(heading, DIM)).collect());
    let mut widths: Vec<usize> = (0..headings.len())
        .map(|column| rows.iter().map(|row| row[column].0.width()).max().unwrap_or(0))
        .collect();
    for (heading, least) in concessions {
        let total =
            widths.iter().filter(|width| **width > 0).map(|width| width + GAP).sum::<usize>() - GAP;
        let width = &mut widths[headings
            .iter()
            .position(|known| known == heading)
            .expect("a concession names a column")];
        match total.saturating_sub(limit) {
            0 => break,
            _ if *least == 0 => *width = 0,
            excess => *width = width.saturating_sub(excess).max(*least).min(*width),
        }
    }
    let mut table = String::new();
    for row in rows {
        let mut padding = 0;
        for (Cell(text, style), width) in
            row.into_iter().zip(&widths).filter(|(_, width)| **width > 0)
        {
            let text = fit(text, *width);
            if !text.is_empty() {
                table += &format!("{:padding$}{style}{text}{style:#}", "");
                padding = 0;
            }
            padding += width - text.width().min(*width) + GAP;
        }
        table.push('\n');
    }
    table
}

fn fit(text: String, width: usize) -> String {
    if text.width() <= width {
        return text;
    }
    let mut used = 1;
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortens_and_then_drops_columns_until_it_fits() {
        let at = |limit| {
            let rows = vec![vec![cell("api"), cell("fleet/api"), cell("直す the\x1b login")]];
            let table = render_within(
                limit,
                &["NAME", "BRANCH", "TASK"],
                rows,
                &[("TASK", 8), ("BRANCH", 0)],
            );
            anstream::adapter::strip_str(&table).to_string()
        };
        assert_eq!(at(80), "NAME  BRANCH     TASK\napi   fleet/api  直す the\u{fffd} login\n");
        assert_eq!(at(26), "NAME  BRANCH     TASK\napi   fleet/api  直す the…\n");
        assert_eq!(at(20), "NAME  TASK\napi   直す th…\n");
    }
}
