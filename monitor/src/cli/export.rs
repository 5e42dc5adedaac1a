//! `simdtop export`: history's rows, for other tools.

use anyhow::{Context, Result};
use std::process::ExitCode;

use super::{
    destination::{CANNOT_WRITE, Format, TableDestination},
    past::Past,
};
use crate::output::export;

#[derive(clap::Args)]
#[command(mut_arg("csv", |argument| argument.help("Print CSV, which is the default")))]
pub struct Arguments {
    /// Write Parquet files under the folder of -o, as host=HOST/day=DATE/activity.parquet
    #[arg(long)]
    parquet: bool,
    #[command(flatten)]
    table: TableDestination,
    #[command(flatten)]
    past: Past,
}

pub fn run(Arguments { parquet, table, past }: Arguments) -> Result<ExitCode> {
    let (destination, formats) = (&table.destination, [table.csv(), (Format::Parquet, parquet)]);
    let (format, shelf, period) = (destination.format(&formats)?, past.shelf()?, past.period()?);
    if format == Format::Parquet {
        let folder = destination.output.as_ref().context("Parquet goes into a folder: name one with -o")?;
        // Whole days, or a later export of part of a day would replace a fuller file.
        past.each_day(&shelf, &period, |file, day| export::parquet(folder, file, day, &file.period()))?;
        return Ok(past.status());
    }
    let mut report = destination.open(&formats, false)?;
    if format != Format::Json {
        export::csv_header(&mut report.out)?;
    }
    let write = if format == Format::Json { export::json_lines } else { export::csv };
    past.each_day(&shelf, &period, |_, day| write(&mut report.out, day, &period)).context(CANNOT_WRITE)?;
    report.write(|_, _| Ok(()))?;
    Ok(past.status())
}
