//! Medians with their spread, the table that they go into, and its chart.

use std::fmt::{self, Write};

/// One value for each round.
#[derive(Clone, Default)]
pub struct Rounds(pub Vec<f64>);

impl Rounds {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Round by round, so that drift in the machine's speed cancels out.
    pub fn with(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(&ours, &theirs)| combine(ours, theirs)).collect())
    }

    pub fn over(&self, other: &Self) -> Self {
        self.with(other, |ours, theirs| ours / theirs)
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(
            f,
            "{:.digits$} ({:.digits$} to {:.digits$})",
            self.median(),
            self.quantile(0.0),
            self.quantile(1.0)
        )
    }
}

#[derive(Default)]
pub struct Table {
    rows: Vec<String>,
    /// A label, and the CPU time as a multiple of HAProxy's.
    bars: Vec<(String, f64)>,
}

impl Table {
    pub fn row(&mut self, measure: &str, figures: &str) {
        let row = format!("| {measure} | {figures} |");
        eprintln!("{row}");
        self.rows.push(row);
    }

    pub fn bar(&mut self, label: &str, ratio: f64) {
        self.bars.push((label.to_owned(), ratio));
    }

    pub fn print(&self) {
        if !self.rows.is_empty() {
            println!("| Measure | Median (least to most) |\n|---|---|");
        }
        self.rows.iter().for_each(|row| println!("{row}"));
    }

    pub fn chart(&self) -> String {
        let (left, width, height) = (230.0, 440.0, 76 + 30 * self.bars.len());
        let most = self.bars.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max);
        let x = |ratio: f64| left + width * ratio / most;
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='740' height='{height}' font-family='sans-serif' font-size='14'>\n\
             <rect width='100%' height='100%' fill='white'/>\n\
             <text x='10' y='22' font-weight='bold'>CPU time as a multiple of HAProxy's (lower is better)</text>\n"
        );
        for (top, (label, ratio)) in (40..).step_by(30).zip(&self.bars) {
            let text_y = top + 15;
            writeln!(
                svg,
                "<text x='{:.0}' y='{text_y}' text-anchor='end'>{label}</text>\
                 <rect x='{left}' y='{top}' width='{:.0}' height='20' fill='#2a7ab0'/>\
                 <text x='{:.0}' y='{text_y}'>{ratio:.2}</text>",
                left - 8.0,
                x(*ratio) - left,
                x(*ratio) + 8.0,
            )
            .unwrap();
        }
        let (one, bottom) = (x(1.0), height - 30);
        svg + &format!(
            "<path d='M{one:.0} 34V{bottom}' stroke='#555' stroke-dasharray='3'/>\
             <text x='{one:.0}' y='{}' text-anchor='middle' fill='#555'>HAProxy</text>\n</svg>\n",
            bottom + 16
        )
    }
}
