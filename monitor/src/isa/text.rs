//! Instructions as text.

use iced_x86::{Formatter, GasFormatter, Instruction, IntelFormatter, MemorySizeOptions, Mnemonic};
use std::sync::{LazyLock, OnceLock};

pub fn mnemonic_name(mnemonic: Mnemonic) -> &'static str {
    static NAMES: LazyLock<Vec<OnceLock<String>>> =
        LazyLock::new(|| vec![OnceLock::new(); Mnemonic::values().len()]);
    NAMES[mnemonic as usize].get_or_init(|| format!("{mnemonic:?}").to_lowercase())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Syntax {
    #[default]
    Intel,
    Att,
}

pub struct Printer(Box<dyn Formatter>);

impl Printer {
    pub fn new(syntax: Syntax) -> Self {
        let mut formatter: Box<dyn Formatter> = match syntax {
            Syntax::Intel => Box::new(IntelFormatter::new()),
            Syntax::Att => Box::new(GasFormatter::new()),
        };
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_rip_relative_addresses(true);
        options.set_memory_size_options(MemorySizeOptions::Minimal);
        Self(formatter)
    }

    pub(super) fn operands(&mut self, instruction: &Instruction) -> Vec<String> {
        let count = self.0.operand_count(instruction);
        let operand = |index| {
            let mut text = String::new();
            // The index is within the count.
            let _ = self.0.format_operand(instruction, &mut text, index);
            text
        };
        (0..count).map(operand).collect()
    }

    pub fn print(&mut self, instruction: &Instruction) -> String {
        let mut text = String::new();
        self.0.format(instruction, &mut text);
        text
    }
}
