//! `simdtop export`: history's rows, for other tools.

use anyhow::Result;
use std::{io::Write, path::PathBuf, process::ExitCode};

use super::{
    common::{Format, open_report},
    past::Past,
};
use crate::output::export;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print CSV, which is the default
    #[arg(long, group = "format")]
    csv: bool,
    /// Print JSON lines
    #[arg(long, group = "format")]
    json: bool,
    /// Write Parquet files under the folder of -o, as host=HOST/day=DATE/activity.parquet
    #[arg(long, group = "format", requires = "output")]
    parquet: bool,
    /// Write here instead of stdout
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    past: Past,
}

pub fn run(Arguments { csv, json, parquet, output, past }: Arguments) -> Result<ExitCode> {
    let json = Format::choose(json, csv, output.as_deref()) == Format::Json;
    let (shelf, period) = (past.shelf()?, past.period()?);
    if let Some(folder) = output.as_ref().filter(|_| parquet) {
        // Whole days, or a later export of part of a day would replace a fuller file.
        past.each_day(&shelf, &period, |file, day| export::parquet(folder, file, day, &file.period()))?;
        return Ok(past.status());
    }
    let mut out = open_report(output.as_deref(), false)?;
    if !json {
        export::csv_header(&mut out)?;
    }
    past.each_day(&shelf, &period, |_, day| {
        if json { export::json_lines(&mut out, day, &period) } else { export::csv(&mut out, day, &period) }
    })?;
    out.flush()?;
    Ok(past.status())
}
