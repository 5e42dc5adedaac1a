//! `simdtop report`: who ran wide code, over a period and across hosts.

use anyhow::{Context, Result};
use std::{io::Write, path::PathBuf, process::ExitCode};

use super::{
    common::{Format, open_report},
    past::{Past, time},
};
use crate::{
    history::{Dimension, Edge, Period, Ranking},
    isa::Width,
    output::report::Report,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// What a row is; several make a row for each combination
    #[arg(long, value_enum, value_delimiter = ',', default_value = "program")]
    by: Vec<Dimension>,
    /// Only rows that ran code at least this wide: v256, v512 or amx
    #[arg(short, long, value_parser = wide_width)]
    width: Option<Width>,
    /// Show who started to run wide, against a period as long that starts at TIME [default: the one just before]
    #[arg(long, value_name = "TIME", requires = "since", value_parser = |text: &str| time(text, Edge::Start))]
    compare: Option<Option<i64>>,
    /// The most rows [default: 40 as text, and otherwise all]
    #[arg(short = 'n', long, visible_alias = "top")]
    count: Option<usize>,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Write to this file instead of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    past: Past,
}

fn wide_width(text: &str) -> Result<Width> {
    let is_it = |width: &Width| {
        width.name().trim_start_matches('v')
            == text.trim().to_lowercase().trim_start_matches('v').trim_end_matches('+')
    };
    Width::WIDE.into_iter().find(is_it).context("give v256, v512 or amx")
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let format = Format::choose(arguments.json, arguments.csv, arguments.output.as_deref());
    let (past, period) = (&arguments.past, arguments.past.period()?);
    let shelf = past.shelf()?;
    let rank =
        |period: Period| Ranking::of(&shelf.files, &arguments.by, &period, |error| past.complain(error));
    let length = past.until.unwrap_or(jiff::Timestamp::now().as_millisecond()).saturating_sub(period.start);
    let earlier = arguments
        .compare
        .map(|start| start.unwrap_or(period.start - length))
        .map(|start| rank(start..start + length));
    let now = rank(period);
    let mut report = Report::new(&now, earlier.as_ref(), arguments.width);
    let mut out = open_report(arguments.output.as_deref(), false)?;
    if format != Format::Text {
        report.rows.truncate(arguments.count.unwrap_or(usize::MAX));
    }
    match format {
        Format::Json => report.write_json(&mut out),
        Format::Csv => report.write_csv(&mut out),
        Format::Text => report.write_text(&mut out, arguments.count.unwrap_or(40)),
    }
    .and_then(|()| out.flush())
    .context("cannot write the report")?;
    Ok(past.status())
}
