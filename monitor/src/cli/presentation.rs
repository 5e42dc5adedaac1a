//! How snapshots are shown, live or replayed.

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use super::common::{Format, open_report};
use crate::{
    model::{Grouping, Snapshot},
    output::{
        self, View,
        columns::{Column, Order},
    },
};

#[derive(clap::Args)]
pub struct Presentation {
    /// Print text instead of opening the screen; the default when stdout is not a terminal
    #[arg(short, long)]
    batch: bool,
    /// Print a JSON line for each interval
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Write to this file instead of stdout; .json and .csv choose the format
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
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
}

fn column() -> impl TypedValueParser<Value = Column> {
    let find = |name: String| Column::all().find(|column| column.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Column::all().map(Column::name)).map(find)
}

impl Presentation {
    pub fn is_on_screen(&self) -> bool {
        let for_script = self.batch || self.per_cpu || self.json || self.csv || self.output.is_some();
        !for_script
            && io::stdout().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    }

    pub fn view(&self) -> View {
        View {
            grouping: if self.threads { Grouping::Thread } else { self.by },
            order: Order { column: self.sort, inverted: false },
        }
    }

    pub fn printer(&self) -> Result<impl FnMut(&Snapshot) -> Result<()>> {
        let (mut out, mut is_first) = (open_report(self.output.as_deref(), false)?, true);
        // -b asks for text, whatever the file is called.
        let name = self.output.as_deref().filter(|_| !self.batch);
        let format = Format::choose(self.json, self.csv, name);
        Ok(move |snapshot: &Snapshot| {
            let written = match format {
                Format::Json => output::json::write(&mut out, snapshot, self.view()),
                Format::Csv => {
                    output::csv::write(&mut out, snapshot, self.view(), std::mem::take(&mut is_first))
                }
                Format::Text => output::text::write(&mut out, snapshot, self.view(), self.per_cpu),
            };
            written.and_then(|()| out.flush()).context("cannot write the output")
        })
    }
}
