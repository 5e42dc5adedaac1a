//! From bytes to instructions, widths and blocks. Pure, and the only user of the decoder.

mod shape;
mod text;
mod width;
mod window;

pub use iced_x86::Instruction;
pub use shape::{Reading, Shape};
pub use text::{Printer, Syntax};
pub use width::{Width, Work, block_work, operand_width};
#[cfg(test)]
pub(crate) use window::tests::hex;
pub use window::{Mode, REACH, Window};
