//! Says why a program died of an illegal instruction, from whatever was pasted.

mod advice;
mod locate;
mod paste;

use anyhow::{Result, bail};
use std::path::Path;

use crate::isa::{Cpu, Fragment, Mode, Syntax};
pub use advice::{Cause, Diagnosis};
use paste::Clue;

/// The faulting one, and a few that follow.
const MAX_INSTRUCTIONS: usize = 4;

#[derive(serde::Serialize)]
pub struct Explanation {
    pub bytes: String,
    pub instructions: Vec<Fragment>,
    /// Where the bytes came from a file.
    pub place: Option<locate::Place>,
    pub diagnosis: Diagnosis,
}

/// `text` may be empty where `file` is a core file.
pub fn explain(
    text: &str,
    file: Option<&Path>,
    force_32_bit: bool,
    syntax: Syntax,
    this_cpu: Option<&Cpu>,
) -> Result<Explanation> {
    let mut mode = if force_32_bit || paste::is_from_32_bit(text) { Mode::Bits32 } else { Mode::Bits64 };
    let clue = paste::read(text);
    let mut located = locate::Located::default();
    let (bytes, mut instructions) = match (clue, file) {
        (Some(Clue::Bytes(bytes)), _) => (bytes, Vec::new()),
        (Some(Clue::Text(fragment)), _) => (Vec::new(), vec![fragment]),
        (place, Some(file)) => {
            located = locate::find(file, place, &mut mode)?;
            (located.bytes, Vec::new())
        }
        (Some(Clue::Place { object, .. }), None) => {
            bail!("this log has an address and no instruction bytes: add --file with the path of {object}")
        }
        (None, None) => bail!(
            "found no instruction in that text: paste the line with its bytes (valgrind without -q, dmesg's Code:, Go, Julia, the JVM, gdb's `x/i $pc`) or bare hex, or give a core file with --file"
        ),
    };
    let mut rest = &bytes[..];
    while let Some(fragment) = Fragment::decode(rest, mode, syntax)
        .filter(|_| !rest.is_empty() && instructions.len() < MAX_INSTRUCTIONS)
    {
        rest = fragment
            .length
            .filter(|_| !fragment.truncated)
            .and_then(|length| rest.get(length..))
            .unwrap_or_default();
        let says_something = instructions.is_empty() || fragment.mnemonic.is_some();
        instructions.extend(says_something.then_some(fragment));
    }
    let names = [
        (libc::SIGSEGV, "SIGSEGV"),
        (libc::SIGBUS, "SIGBUS"),
        (libc::SIGFPE, "SIGFPE"),
        (libc::SIGABRT, "SIGABRT"),
    ];
    let other_signal = names
        .into_iter()
        .find(|(number, _)| located.signal == Some(*number))
        .map(|(_, name)| name)
        .or_else(|| paste::other_signal(text));
    let diagnosis =
        advice::diagnose(&bytes, instructions.first(), paste::is_from_valgrind(text), other_signal, this_cpu);
    Ok(Explanation {
        bytes: bytes.iter().take(15).map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" "),
        instructions,
        place: located.place,
        diagnosis,
    })
}
