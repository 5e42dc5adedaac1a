//! Finds a file's functions, and what each uses and refers to.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};
use rayon::prelude::*;
use std::ops::Range;

use super::{
    binary::{Binary, Link, Root, Section},
    walk::{Trust, is_padding, walk},
};
use crate::isa::{Cpu, Features, Mode, Upper, Width, operand_width, skim, upper_effect};

/// Each round follows the calls of the functions that the last one found.
const MAX_ROUNDS: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// A call or jump before the function's first condition.
    AlwaysCalls,
    Calls,
    TakesAddress,
    Reads,
    Writes,
}

pub struct Function {
    limits: Range<u64>,
    trust: Trust,
    /// Known only for labels.
    is_called: bool,
    covered: Vec<Range<u64>>,
    /// Those above the baseline; and the part of them used before its first condition.
    pub features: Features,
    pub always: Features,
    /// A bit for each [`Width`].
    widths: u8,
    /// It has legacy SSE instructions, so it was not compiled for AVX.
    pub has_legacy_sse: bool,
    /// It has no conditional branch.
    pub is_straight: bool,
    /// It runs `cpuid`, or uses another file's knowledge of the CPU.
    pub asks_cpu: bool,
    /// Addresses outside it, sorted.
    pub uses: Vec<(u64, Use)>,
}

impl Function {
    pub fn start(&self) -> u64 {
        self.limits.start
    }

    pub fn end(&self) -> u64 {
        self.covered.last().map_or(self.limits.start, |last| last.end)
    }

    /// A label without a type may be a table's, and so may an address that is only taken.
    pub(super) fn has_sure_start(&self, binary: &Binary) -> bool {
        self.trust != Trust::Guessed && (self.is_called || !binary.labels.contains(&self.start()))
    }

    /// With any data at its end, where its bounds are known.
    pub(super) fn outer_end(&self) -> u64 {
        if self.trust == Trust::Bounded { self.limits.end } else { self.end() }
    }

    pub fn size(&self) -> u64 {
        self.end() - self.start()
    }

    pub fn widths(&self) -> impl Iterator<Item = Width> + use<> {
        let widths = self.widths;
        Width::VECTORS.into_iter().filter(move |&width| widths >> width as u32 & 1 == 1)
    }

    pub fn instructions(&self, binary: &Binary) -> Vec<Instruction> {
        let mut instructions = Vec::new();
        walk(binary, self.limits.clone(), self.trust, |instruction| instructions.push(*instruction));
        instructions
    }

    fn blank(limits: Range<u64>, trust: Trust) -> Self {
        Self {
            limits,
            trust,
            covered: Vec::new(),
            features: Features::NONE,
            always: Features::NONE,
            widths: 0,
            has_legacy_sse: false,
            asks_cpu: false,
            is_called: false,
            is_straight: true,
            uses: Vec::new(),
        }
    }

    /// `None` where it needs a closer look: it uses a feature, or leads to code with no known bounds.
    fn skim(binary: &Binary, limits: Range<u64>, gaps: &[Range<u64>]) -> Option<Self> {
        let section =
            binary.section_of(limits.start).filter(|_| binary.mode == Mode::Bits64 && !binary.is_object)?;
        let (bytes, mut enters_gap) = (&section.bytes[(limits.start - section.address) as usize..], false);
        let width = skim(bytes, (limits.end - limits.start) as usize, limits.start, |target| {
            enters_gap |= lies_in(gaps, target)
        })?;
        (!enters_gap).then(|| Self {
            covered: vec![limits.clone()],
            widths: 1 << width as u32,
            ..Self::blank(limits, Trust::Bounded)
        })
    }

    fn read(binary: &Binary, limits: Range<u64>, trust: Trust, with_uses: bool) -> Self {
        let mut function = Self::blank(limits.clone(), trust);
        let (baseline, mut is_always) = (Cpu::level(1).features, true);
        function.covered = walk(binary, limits, trust, |instruction| {
            let features = Features::to_run(instruction);
            if !features.is_empty() {
                function.features |= features - baseline;
                function.always |= if is_always { features - baseline } else { Features::NONE };
                function.widths |= 1 << operand_width(instruction) as u32;
                function.has_legacy_sse |= upper_effect(instruction) == Some(Upper::Suffers);
            }
            function.note_use(binary, instruction, &mut is_always, with_uses);
        });
        function.uses.sort_unstable();
        function.uses.dedup();
        function.uses.shrink_to_fit();
        function
    }

    fn note_use(
        &mut self,
        binary: &Binary,
        instruction: &Instruction,
        is_always: &mut bool,
        with_uses: bool,
    ) {
        let flow = instruction.flow_control();
        self.is_straight &= flow != FlowControl::ConditionalBranch;
        *is_always &= flow != FlowControl::ConditionalBranch;
        let calls = if *is_always { Use::AlwaysCalls } else { Use::Calls };
        *is_always &= matches!(flow, FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall);
        let mnemonic = instruction.mnemonic();
        let (mut target, mut kind) = if instruction.is_ip_rel_memory_operand() {
            let is_written = instruction.op0_kind() == OpKind::Memory
                && !matches!(mnemonic, Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Bt | Mnemonic::Push);
            let kind = match flow {
                FlowControl::Next if mnemonic == Mnemonic::Lea => Use::TakesAddress,
                FlowControl::Next => {
                    if is_written {
                        Use::Writes
                    } else {
                        Use::Reads
                    }
                }
                _ => calls,
            };
            (instruction.ip_rel_memory_address(), kind)
        } else if flow != FlowControl::Next {
            (instruction.near_branch_target(), calls)
        } else if (binary.is_fixed || binary.is_object)
            && matches!(
                instruction.op1_kind(),
                OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64
            )
            && mnemonic == Mnemonic::Mov
        {
            (instruction.immediate(1), Use::TakesAddress)
        } else {
            self.asks_cpu |= matches!(mnemonic, Mnemonic::Cpuid | Mnemonic::Xgetbv);
            return;
        };
        let link = match binary.is_object {
            true => (instruction.ip()..instruction.next_ip()).find_map(|place| binary.links.get(&place)),
            false if with_uses && instruction.is_ip_rel_memory_operand() => binary.links.get(&target),
            false => None,
        };
        match link {
            Some(Link::Cpu) => return self.asks_cpu = true,
            Some(Link::Elsewhere) => return,
            // What is done with the variable is out of sight.
            Some(Link::ThreadLocal) => {
                return self.uses.extend([(target, Use::Reads), (target, Use::Writes)]);
            }
            // Loading from the GOT is taking an address.
            Some(&Link::To(linked)) => {
                (target, kind) =
                    (linked, if kind == Use::Reads && !binary.is_object { Use::TakesAddress } else { kind })
            }
            None => {}
        }
        let is_inside = self.trust == Trust::Bounded && self.limits.contains(&target)
            || kind <= Use::Calls
                && flow != FlowControl::Call
                && (instruction.ip()..self.limits.end).contains(&target);
        if !is_inside
            && target != 0
            && (binary.section_of(target).is_some()
                || with_uses && (binary.is_writable(target) || binary.holds_pointer(target)))
        {
            self.uses.push((target, kind));
        }
    }
}

fn lies_in(ranges: &[Range<u64>], address: u64) -> bool {
    ranges
        .get(ranges.partition_point(|range| range.end <= address))
        .is_some_and(|range| range.start <= address)
}

/// What the sorted `covered` leaves of the code sections, but for padding.
fn gaps(binary: &Binary, covered: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let (mut covered, mut gaps) = (covered.peekable(), Vec::new());
    for section in &binary.code {
        let (mut at, end) = (section.address, section.addresses().end);
        while at < end {
            let next = covered.next_if(|range| range.start < end).unwrap_or(end..end);
            gaps.extend((at < next.start).then_some((section, at..next.start)));
            at = at.max(next.end);
        }
    }
    let holds_more = |(section, gap): &(&Section, Range<u64>)| {
        !is_padding(
            &section.bytes[(gap.start - section.address) as usize..(gap.end - section.address) as usize],
        )
    };
    gaps.into_par_iter().with_min_len(1024).filter(holds_more).map(|(_, gap)| gap).collect()
}

pub struct Functions {
    /// By address.
    pub list: Vec<Function>,
    /// What lies between the functions with known bounds, and is more than padding.
    gaps: Vec<Range<u64>>,
}

impl Functions {
    /// `with_uses` keeps what each refers to, for working out what is reached.
    pub fn find(binary: &Binary, with_uses: bool) -> Self {
        let mut bounds: Vec<_> = binary.bounds.iter().filter(|range| !range.is_empty()).cloned().collect();
        bounds.par_sort_unstable_by_key(|range| (range.start, std::cmp::Reverse(range.end)));
        bounds.dedup_by_key(|range| range.start);
        // A function with a second entry is cut there.
        let ends = bounds.iter().skip(1).map(|next| next.start).chain([u64::MAX]);
        let limits: Vec<_> =
            bounds.iter().zip(ends).map(|(range, next)| range.start..range.end.min(next)).collect();
        let gaps =
            gaps(binary, limits.iter().filter(|limits| !binary.labels.contains(&limits.start)).cloned());
        let read = |limits: Range<u64>| {
            let skimmed = (!with_uses).then(|| Function::skim(binary, limits.clone(), &gaps)).flatten();
            skimmed.unwrap_or_else(|| Function::read(binary, limits, Trust::Bounded, with_uses))
        };
        let mut functions =
            Self { list: limits.into_par_iter().with_min_len(64).map(read).collect(), gaps: gaps.clone() };
        for (function, _) in functions
            .list
            .iter_mut()
            .zip(&bounds)
            .filter(|(function, whole)| function.limits.end < whole.end && !binary.is_stub(whole.start))
        {
            function.uses.push((function.limits.end, Use::Calls));
        }

        let labels =
            binary.bounds.iter().filter(|range| range.is_empty()).map(|range| (range.start, Use::Calls));
        let roots = binary.roots.iter().map(|&(address, root)| {
            (address, if root == Root::Pointer { Use::TakesAddress } else { Use::Calls })
        });
        let is_new = |(address, kind): &(u64, Use)| *kind <= Use::TakesAddress && lies_in(&gaps, *address);
        let mut entries: Vec<_> = functions
            .list
            .par_iter()
            .flat_map_iter(|function| function.uses.iter().copied().filter(is_new))
            .collect();
        entries.extend(labels.chain(roots).filter(is_new));
        for _ in 0..MAX_ROUNDS {
            entries.retain(|&(address, kind)| {
                kind <= Use::TakesAddress
                    && binary.section_of(address).is_some()
                    && functions.holding(address).is_none()
            });
            if entries.is_empty() {
                break;
            }
            entries = functions.add_unbounded(binary, entries, with_uses);
        }
        let calls = functions
            .list
            .iter()
            .filter(|_| !binary.labels.is_empty())
            .flat_map(|function| &function.uses)
            .filter(|(address, kind)| *kind <= Use::Calls && binary.labels.contains(address));
        for index in calls.filter_map(|(address, _)| functions.holding(*address)).collect::<Vec<_>>() {
            functions.list[index].is_called = true;
        }
        functions
    }

    /// Gives what the new functions refer to.
    fn add_unbounded(
        &mut self,
        binary: &Binary,
        mut entries: Vec<(u64, Use)>,
        with_uses: bool,
    ) -> Vec<(u64, Use)> {
        entries.sort_unstable();
        entries.dedup_by_key(|(address, _)| *address);
        let mut found: Vec<Function> = Vec::new();
        for (index, &(start, kind)) in entries.iter().enumerate() {
            let next_called = entries[index + 1..]
                .iter()
                .take(64)
                .find(|(_, kind)| *kind <= Use::Calls)
                .map_or(u64::MAX, |(address, _)| *address);
            let next_known = self
                .0
                .get(self.list.partition_point(|function| function.start() <= start))
                .map_or(u64::MAX, Function::start);
            if found.last().is_none_or(|last| last.end() <= start) {
                let trust = if kind <= Use::Calls { Trust::Called } else { Trust::Guessed };
                let mut function =
                    Function::read(binary, start..next_called.min(next_known), trust, with_uses);
                // It may fall into the next.
                if function.end() == function.limits.end
                    && function.instructions(binary).last().is_some_and(|last| !crate::isa::stops(last))
                {
                    function.uses.push((function.limits.end, Use::Calls));
                }
                found.extend(Some(function).filter(|function| function.end() > start));
            }
        }
        let uses = found.iter().flat_map(|function| function.uses.iter().copied()).collect();
        if !found.is_empty() {
            self.list.append(&mut found);
            self.list.sort_unstable_by_key(Function::start);
        }
        uses
    }

    /// Generated code has no entries to start from, so every stretch that looks like code counts.
    pub fn guess(binary: &Binary) -> Self {
        let mut functions = Vec::new();
        for section in &binary.code {
            let (mut at, end) = (section.address, section.addresses().end);
            while at < end {
                let is_blank = section.bytes[(at - section.address) as usize..].starts_with(&[0, 0]);
                let function = (!is_blank)
                    .then(|| Function::read(binary, at..end.min(at + (1 << 20)), Trust::Guessed, false));
                at = function.as_ref().map_or(at, Function::end).max(at + 1).next_multiple_of(16);
                functions.extend(function.filter(|function| !function.covered.is_empty()));
            }
        }
        Self { list: functions, gaps: binary.code.iter().map(Section::addresses).collect() }
    }

    pub fn holding(&self, address: u64) -> Option<usize> {
        let index = self.list.partition_point(|function| function.start() <= address).checked_sub(1)?;
        (address < self.list[index].outer_end()).then_some(index)
    }

    /// Bytes of the code sections that are neither code nor padding.
    pub fn undecoded_bytes(&self, binary: &Binary) -> u64 {
        // The padding after most functions has been looked at already.
        let padding = |pair: &[Function]| {
            Some(pair[0].limits.end..pair.get(1)?.start()).filter(|after| {
                pair[0].trust == Trust::Bounded
                    && pair[0].end() == after.start
                    && !lies_in(&self.gaps, after.start)
                    && binary
                        .section_of(after.start)
                        .is_some_and(|section| after.end < section.addresses().end)
            })
        };
        let covered = self.list.iter().enumerate().flat_map(|(index, function)| {
            function.covered.iter().cloned().chain(padding(&self.list[index..]))
        });
        gaps(binary, covered).iter().map(|gap| gap.end - gap.start).sum()
    }
}
