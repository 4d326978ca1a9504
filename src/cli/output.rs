//! Text for terminals.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;

/// Writes a result to standard output. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout().lock(), "{}", text.trim_end()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_json(result: &impl Serialize) -> anyhow::Result<()> {
    print(&serde_json::to_string_pretty(result)?)
}

/// Escapes whatever could move the cursor, reorder the line or hide in it.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Aligns rows under their headings. A heading that starts with `>` has its column to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut lines = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
    lines.extend(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let aligned = lines.iter().map(|line| {
        let cells = line.iter().zip(widths).zip(headings).map(|((cell, width), heading)| {
            if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    });
    aligned.collect()
}

/// With commas between thousands.
pub fn count(n: u64) -> String {
    indicatif::HumanCount(n).to_string()
}

/// Exact to the millisecond, in a form that the settings take back: `1h 30m`, `45d`.
pub fn duration(span: Duration) -> String {
    let mut rest = span.as_millis();
    let mut parts = Vec::new();
    for (unit, millis) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
        if rest >= millis {
            parts.push(format!("{}{unit}", rest / millis));
            rest %= millis;
        }
    }
    if parts.is_empty() { "0s".to_owned() } else { parts.join(" ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_aligned_and_its_cells_cannot_steer_the_terminal() {
        let rows = [["é\u{1b}[2J\n".to_owned(), count(1234)], ["\u{202e}".to_owned(), count(5)]];
        let expected = "CLIENT            N\né\\u{1b}[2J\\n  1,234\n\\u{202e}          5\n";
        assert_eq!(table(["CLIENT", ">N"], rows), expected);
    }

    #[test]
    fn durations_use_no_unit_longer_than_a_day() {
        let shown =
            [0, 1500, 5_400_000, 45 * 86_400_000].map(|millis| duration(Duration::from_millis(millis)));
        assert_eq!(shown, ["0s", "1s 500ms", "1h 30m", "45d"]);
    }
}
