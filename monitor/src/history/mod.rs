//! History: a SQLite file for each host and UTC day. docs/history.md describes the schema.

mod columns;
mod files;
mod reader;
mod record;
mod report;
mod retention;
mod times;
mod writer;

pub use columns::Counts;
pub use files::{DayFile, Shelf};
pub use reader::{Day, Period};
pub use record::{Logged, Record};
pub use report::{Dimension, Ranking, Summary};
pub use retention::Retention;
pub use times::{Edge, parse_time};
pub use writer::{Refusal, Writer};

#[cfg(test)]
mod tests;
