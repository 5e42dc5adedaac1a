//! `simdtop`: the live view, or the same data for scripts.

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use super::{
    common::{Watch, open_report, seconds},
    interrupt::on_interrupt,
};
use crate::{
    model::Grouping,
    output::{
        self, View,
        columns::{Column, Order},
    },
    pipeline::{self, Command, Pipeline},
    ui,
};

/// The screen's first figures come after this long, whatever the interval.
const FIRST_SCREEN: Duration = Duration::from_millis(150);

#[derive(clap::Args)]
pub struct Arguments {
    /// Print text instead of opening the screen; the default when stdout is not a terminal
    #[arg(short, long)]
    batch: bool,
    /// Print a JSON line for each interval
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Write to this file instead of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The interval
    #[arg(short, long, value_name = "SECS", default_value = "1", value_parser = seconds)]
    delay: Duration,
    /// End after this many intervals
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// End after this long
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    duration: Option<Duration>,
    /// What a row is
    #[arg(long, value_enum, default_value_t)]
    by: Grouping,
    /// A row for each thread; short for --by thread
    #[arg(short = 'H', long, conflicts_with = "by")]
    threads: bool,
    /// Add a table of CPUs to the text
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    per_cpu: bool,
    /// The column to sort by
    #[arg(short, long, value_name = "COLUMN", default_value = "wide", value_parser = column())]
    sort: Column,
    #[command(flatten)]
    watch: Watch,
}

fn column() -> impl TypedValueParser<Value = Column> {
    let find = |name: String| Column::all().find(|column| column.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Column::all().map(Column::name)).map(find)
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let for_script =
        arguments.batch || arguments.per_cpu || arguments.json || arguments.csv || arguments.output.is_some();
    let on_screen = !for_script
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let grouping = if arguments.threads { Grouping::Thread } else { arguments.by };
    let view = View { grouping, order: Order { column: arguments.sort, inverted: false } };
    let mut options = arguments.watch.options(arguments.delay, arguments.duration)?;
    if on_screen {
        options.first_interval = options.interval.min(FIRST_SCREEN);
    }
    let pipeline = pipeline::start(options)?;
    let runtime = pipeline::runtime()?;
    if on_screen {
        runtime.block_on(ui::run(pipeline, view, arguments.delay, arguments.count))?;
    } else {
        runtime.block_on(print(pipeline, view, &arguments))?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn print(mut pipeline: Pipeline, view: View, arguments: &Arguments) -> Result<()> {
    let mut out = open_report(arguments.output.as_deref(), false)?;
    on_interrupt(pipeline.later(Command::Finish))?;
    let mut printed = 0;
    while arguments.count != Some(printed) {
        let Some(snapshot) = pipeline.next().await? else { break };
        let written = match arguments {
            Arguments { json: true, .. } => output::json::write(&mut out, &snapshot, view),
            Arguments { csv: true, .. } => output::csv::write(&mut out, &snapshot, view, printed == 0),
            _ => output::text::write(&mut out, &snapshot, view, arguments.per_cpu),
        };
        written.and_then(|()| out.flush()).context("cannot write the output")?;
        printed += 1;
    }
    Ok(())
}
