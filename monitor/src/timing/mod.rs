//! Times parts of a program with probes, and splits their time by what the thread was doing.

mod follow;
mod kernel;
mod names;
mod plan;
mod report;
mod semaphore;
mod session;
mod sites;
mod spec;

pub use follow::{follow_command, follow_processes};
pub use report::{PartTimes, Split, Timing, TreeNode};
pub use session::{Session, Trace};
pub use spec::Spec;
