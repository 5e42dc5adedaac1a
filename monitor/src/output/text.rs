//! Plain text, for people and for grep.

use std::io::{self, Write};
use unicode_width::UnicodeWidthStr;

use super::{
    View,
    columns::Column,
    cpus, findings,
    words::{fit, local_time, percent, printable},
};
use crate::{
    isa::Width,
    model::{Snapshot, Usage},
};

/// The CPU and the sampler.
pub fn machine(snapshot: &Snapshot) -> String {
    let machine = &snapshot.machine;
    let cpus = snapshot.health.watched_cpus.0.len();
    let plural = if cpus == 1 { "" } else { "s" };
    format!(
        "{} {} Hz on {cpus} CPU{plural}, {}",
        machine.sampler,
        machine.rate_hz,
        printable(&machine.cpu_model)
    )
}

pub fn own_cost(snapshot: &Snapshot) -> String {
    let Some(own) = snapshot.own else { return "from history".into() };
    let memory = own.resident_bytes.map_or("-".into(), |bytes| format!("{:.0}", bytes as f64 / 1e6));
    format!("own {}% CPU {memory} MB", percent(Some(own.cpu_s / snapshot.interval_s)))
}

/// How much of the watched CPUs' time was used.
pub fn busy(snapshot: &Snapshot) -> f64 {
    let capacity = snapshot.interval_s * snapshot.health.watched_cpus.0.len().max(1) as f64;
    (snapshot.system.cpu_s() / capacity).min(1.0)
}

pub fn shares(usage: &Usage) -> String {
    if usage.samples == 0 {
        return "no samples".into();
    }
    Width::ALL.map(|width| format!("{} {}%", width.phrase(), percent(usage.share(width)))).join(", ")
}

/// Columns as wide as their widest cell. `to_right` marks those that hold numbers.
/// Each line is made twice rather than kept, because a busy host has very many.
pub fn write_table(
    out: &mut dyn Write,
    to_right: &[bool],
    lines: impl Iterator<Item = Vec<String>> + Clone,
) -> io::Result<()> {
    let mut widths = vec![0; to_right.len()];
    for cells in lines.clone() {
        widths.iter_mut().zip(cells).for_each(|(width, cell)| *width = cell.width().max(*width));
    }
    for cells in lines {
        let cells =
            cells.iter().zip(&widths).zip(to_right).map(|((cell, &width), &right)| fit(cell, width, right));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join(" ").trim_end())?;
    }
    Ok(())
}

/// The first `most` rows, of numbers and then a name.
pub fn write_top(out: &mut dyn Write, titles: &[&str], rows: &[Vec<String>], most: usize) -> io::Result<()> {
    let to_right: Vec<_> = (1..=titles.len()).map(|column| column < titles.len()).collect();
    let titles = titles.iter().map(|title| title.to_string()).collect();
    let lines =
        rows.iter().take(most).map(|row| row.iter().map(|cell| printable(cell).into_owned()).collect());
    write_table(out, &to_right, std::iter::once(titles).chain(lines))?;
    write_more(out, rows.len(), most)
}

/// Says how many rows were left out, if any were.
pub fn write_more(out: &mut dyn Write, rows: usize, most: usize) -> io::Result<()> {
    if rows > most { writeln!(out, "and {} more: see --top", rows - most) } else { Ok(()) }
}

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, view: View, per_cpu: bool) -> io::Result<()> {
    let time = local_time(snapshot.time, "%F %T");
    writeln!(out, "simdtop {time}  {}  {}", printable(&snapshot.machine.host), machine(snapshot))?;
    let (interval, busy, lost) = (snapshot.interval_s, percent(Some(busy(snapshot))), snapshot.health.lost());
    let samples = snapshot.system.samples;
    writeln!(out, "{interval:.2} s, {busy}% busy, {samples} samples, {lost} lost, {}", own_cost(snapshot))?;
    writeln!(out, "System: {}", shares(&snapshot.system))?;
    for problem in snapshot.health.problems() {
        writeln!(out, "Note: {problem}")?;
    }
    let findings = findings::all(snapshot);
    for finding in &findings {
        writeln!(out, "Finding: {}", finding.text)?;
    }
    if !findings.is_empty() {
        writeln!(out, "{}", snapshot.machine.downclocking.sentence())?;
    }
    if per_cpu {
        let lines = snapshot.cpus.iter().map(|cpu| cpus::cells(cpu, snapshot));
        let to_right: Vec<_> = (0..cpus::TITLES.len()).map(|column| column < cpus::BAR).collect();
        write_table(out, &to_right, std::iter::once(cpus::TITLES.map(Into::into).into()).chain(lines))?;
    }
    let columns: Vec<_> = Column::all().filter(|column| column.applies_to(view.grouping)).collect();
    let titles = columns.iter().map(|column| column.title(view.grouping).to_owned()).collect();
    let rows = view.rows(&snapshot.processes);
    let lines =
        rows.iter().map(|row| columns.iter().map(|column| column.text(row, snapshot, None)).collect());
    write_table(
        out,
        &columns.iter().map(|column| column.is_numeric()).collect::<Vec<_>>(),
        std::iter::once(titles).chain(lines),
    )?;
    writeln!(out)
}
