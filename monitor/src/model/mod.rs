//! From the kernel's records to a [`Snapshot`] or a [`Profile`]. Pure: no I/O and no clock.

mod classifier;
mod monitor;
mod profile;
mod rows;
mod shapes;
mod snapshot;
mod usage;

pub use monitor::Monitor;
pub use profile::{Profile, ProfiledFunction, Spots};
pub use rows::{Grouping, Row, RowId, rows};
pub use snapshot::{Health, Hot, Machine, Process, ProcessId, Snapshot, Thread};
pub use usage::Usage;
