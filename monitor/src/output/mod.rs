//! Snapshots as text, JSON and CSV.

pub mod catches;
pub mod columns;
pub mod cpus;
pub mod csv;
pub mod export;
pub mod findings;
pub mod json;
pub mod mix;
pub mod profile;
pub mod report;
pub mod text;
pub mod timing;
pub mod verdicts;
pub mod words;

use columns::Order;

use crate::model::{Grouping, Process, Row, rows};

/// A line on stderr. It may hold names, which stay text.
pub fn warn(message: impl std::fmt::Display) {
    use std::io::Write;
    // There is nowhere left to report a failure to.
    let _ = writeln!(std::io::stderr(), "simdtop: {}", words::printable(&format!("{message:#}")));
}

/// How a snapshot's rows are made and ordered.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub grouping: Grouping,
    pub order: Order,
}

impl View {
    pub fn rows<'a>(&self, processes: impl IntoIterator<Item = &'a Process>) -> Vec<Row<'a>> {
        let mut rows = rows(processes, self.grouping);
        rows.sort_by(|a, b| self.order.compare(a, b));
        rows
    }

    pub fn by(self, grouping: Grouping) -> Self {
        Self { grouping, ..self }
    }
}
