//! Reports each site of a class of instructions, the first time that it runs.

mod launched;
mod namer;
mod wanted;

use serde::Serialize;
use std::sync::Arc;

use crate::isa::{Features, Width};
pub use launched::Launched;
pub use wanted::{Kind, Libraries, Wanted};

#[derive(Clone, Serialize)]
pub struct Frame {
    pub object: Option<Arc<str>>,
    pub function: Option<Arc<str>>,
    pub address: String,
}

#[derive(Clone, Serialize)]
pub struct Catch {
    pub pid: u32,
    pub tid: u32,
    #[serde(flatten)]
    pub site: Frame,
    pub instruction: String,
    pub features: Features,
    pub width: Width,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// With dirty uppers, the legacy SSE instruction that ran next. The stack is then that one's.
    pub victim: Option<String>,
    /// Innermost first.
    pub stack: Vec<Frame>,
}

/// Takes the catches as they are named.
pub type Sink<'a> = &'a mut dyn FnMut(&[Catch]) -> std::io::Result<()>;
