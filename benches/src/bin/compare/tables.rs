//! From samples to Markdown.

use std::collections::BTreeMap;
use std::iter;

use workloads::PEAK;

use crate::measure::{Row, Sample};

pub struct Table {
    title: String,
    rows: Vec<(String, Vec<f64>)>,
}

/// The fastest time, since other programs on the machine only ever add to it, and the median peak.
pub fn timed(rows: &[Row], baseline: usize, baseline_name: &str) -> Vec<Table> {
    let fastest = |samples: &[Sample]| samples.iter().map(|it| it.seconds).fold(f64::MAX, f64::min);
    let table = |title: &str, figure: &dyn Fn(&[Sample]) -> f64| {
        let rows = rows.iter().map(|row| figures_of(row, figure)).collect();
        let mut table = Table { title: title.to_owned(), rows };
        let growth = table.growth();
        let summary = if growth.is_empty() { table.over(baseline, baseline_name) } else { growth };
        table.rows.extend(summary);
        table
    };
    vec![table("fastest run, seconds", &fastest), table(PEAK, &|samples| median(samples, PEAK))]
}

/// A table for each figure that the workloads reported, with its median over the runs.
pub fn reported(rows: &[Row]) -> Vec<Table> {
    let mut tables: BTreeMap<&String, Vec<_>> = BTreeMap::new();
    for row in rows {
        for label in row.samples[0][0].figures.keys().filter(|label| *label != PEAK) {
            tables.entry(label).or_default().push(figures_of(row, &|it| median(it, label)));
        }
    }
    tables.into_iter().map(|(title, rows)| Table { title: title.clone(), rows }).collect()
}

fn figures_of(row: &Row, figure: &dyn Fn(&[Sample]) -> f64) -> (String, Vec<f64>) {
    (row.workload.to_owned(), row.samples.iter().map(|samples| figure(samples)).collect())
}

fn median(samples: &[Sample], label: &str) -> f64 {
    let mut values: Vec<_> = samples.iter().map(|sample| sample.figures[label]).collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

impl Table {
    /// Rows with each column's mean and worst ratio to the baseline column.
    fn over(&self, baseline: usize, name: &str) -> Vec<(String, Vec<f64>)> {
        let ratios = |column: usize| self.rows.iter().map(move |(_, it)| it[column] / it[baseline]);
        let mean =
            |column| (ratios(column).map(f64::ln).sum::<f64>() / self.rows.len() as f64).exp();
        let worst = |column| ratios(column).fold(0.0, f64::max);
        let columns = 0..self.rows[0].1.len();
        vec![
            (format!("**geometric mean over {name}**"), columns.clone().map(mean).collect()),
            (format!("**worst over {name}**"), columns.map(worst).collect()),
        ]
    }

    /// For each pair of rows `NAME-1x` and `NAME-10x`, a row with their ratio.
    fn growth(&self) -> Vec<(String, Vec<f64>)> {
        let pair = |(name, small): &(String, Vec<f64>)| {
            let stem = name.strip_suffix("-1x")?;
            let (_, large) = self.rows.iter().find(|(name, _)| *name == format!("{stem}-10x"))?;
            let ratios = iter::zip(large, small).map(|(large, small)| large / small);
            Some((format!("**{stem}, 10x over 1x**"), ratios.collect()))
        };
        self.rows.iter().filter_map(pair).collect()
    }

    /// Padded, so that it reads well in a terminal too.
    pub fn markdown(&self, columns: &[&str]) -> String {
        let labels = self.rows.iter().map(|(label, _)| label).chain([&self.title]);
        let width = labels.map(|label| label.chars().count()).max().unwrap_or(0);
        let line = |label: &str, cells: Vec<String>| {
            let cells: String = cells.iter().map(|cell| format!(" {cell:>8} |")).collect();
            format!("| {label:<width$} |{cells}\n")
        };
        let mut text = line(&self.title, columns.iter().map(|name| name.to_string()).collect());
        text += &line(&"-".repeat(width), vec!["-------:".to_owned(); columns.len()]);
        for (label, figures) in &self.rows {
            text += &line(label, figures.iter().copied().map(rounded).collect());
        }
        text
    }
}

fn rounded(figure: f64) -> String {
    match figure {
        ..10.0 => format!("{figure:.3}"),
        10.0..100.0 => format!("{figure:.1}"),
        _ => format!("{figure:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each value is one run's time and its peak.
    fn row(workload: &'static str, columns: [&[f64]; 2]) -> Row {
        let sample = |&it: &f64| Sample { seconds: it, figures: [(PEAK.to_owned(), it)].into() };
        Row { workload, samples: columns.map(|runs| runs.iter().map(sample).collect()).into() }
    }

    #[test]
    fn times_are_the_fastest_and_peaks_the_median() {
        let tables = timed(&[row("a", [&[9.0, 1.0, 2.0], &[8.0, 2.0]])], 0, "x");
        assert_eq!(tables[0].rows[0].1, [1.0, 2.0]);
        assert_eq!(tables[1].rows[0].1, [2.0, 5.0]);
    }

    #[test]
    fn the_summary_is_over_the_baseline() {
        let tables = timed(&[row("a", [&[16.0], &[2.0]]), row("b", [&[0.5], &[1.0]])], 1, "y");
        let expected = "\
            | fastest run, seconds      |        x |        y |\n\
            | ------------------------- | -------: | -------: |\n\
            | a                         |     16.0 |    2.000 |\n\
            | b                         |    0.500 |    1.000 |\n\
            | **geometric mean over y** |    2.000 |    1.000 |\n\
            | **worst over y**          |    8.000 |    1.000 |\n";
        assert_eq!(tables[0].markdown(&["x", "y"]), expected);
    }

    #[test]
    fn pairs_are_summarised_by_their_growth() {
        let rows = [row("a-1x", [&[1.0], &[2.0]]), row("a-10x", [&[10.0], &[50.0]])];
        let expected = ("**a, 10x over 1x**".to_owned(), vec![10.0, 25.0]);
        assert_eq!(timed(&rows, 0, "x")[0].rows[2..], [expected]);
    }
}
