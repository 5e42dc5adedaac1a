//! Tells code that runs on any CPU from code that a check of the CPU chooses.

use foldhash::HashSet;
use std::collections::BinaryHeap;

use super::{
    binary::{Binary, Root},
    functions::{Function, Functions, Use},
    names::is_for_an_isa,
};
use crate::isa::Features;

/// A function this small that learns something of the CPU is taken to return it.
const SMALL_FUNCTION: u64 = 400;
/// One this small that calls such a function is taken to store the answer.
const SETUP_FUNCTION: u64 = 4096;
/// A feature word may be a field this far into a variable whose address is taken.
const FIELD_REACH: u64 = 64;
/// Compilers never use these unasked. A library that offers them leaves the check to its caller.
const EXPLICIT: &str = "pku rtm user_shstk xsave xsaveopt xsavec xsaves fsgsbase rdpid clwb clflushopt waitpkg serialize \
    tsxldtrk enqcmd uintr ptwrite movdiri movdir64b mwaitx clzero rdpru rdrand rdseed lwp keylocker ace";

/// Nor these. A library that can check the CPU offers a function that says whether they are there.
const CRYPTOGRAPHY: &str = "aes pclmulqdq sha_ni";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    Unreferenced,
    Dispatched,
    Unsure,
    Required,
}

/// The most direct way to a function, the most guarded first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    None,
    /// Through a check of the CPU, a resolver, or an export that is named for an instruction set.
    Checked,
    /// Through a pointer in data, or a condition in code that was compiled for an older CPU.
    Chosen,
    /// Through conditions, none of them known to be about the CPU.
    FromExport,
    AlwaysFromExport,
    FromStart,
    AlwaysFromStart,
}

pub struct Needs {
    /// For each function: the need of its code before its first condition, and of the rest.
    by_function: Vec<[(Need, Need); 2]>,
    /// The file can learn what the CPU has.
    pub can_check: bool,
    explicit: Features,
}

fn size(function: &Function) -> u64 {
    function.end() - function.start()
}

fn callees<'a>(functions: &'a Functions, function: &'a Function) -> impl Iterator<Item = (usize, Use)> + 'a {
    function
        .uses
        .iter()
        .filter(|(_, kind)| *kind <= Use::TakesAddress)
        .filter_map(|&(address, kind)| Some((functions.holding(address)?, kind)))
}

/// Which functions learn what the CPU has: from `cpuid`, from a function that does, or from a variable that one sets.
/// The second list leaves out those that only call for the answer.
fn find_checks(binary: &Binary, functions: &Functions, calls: &[Vec<(u32, Use)>]) -> (Vec<bool>, Vec<bool>) {
    let all = &functions.0;
    let mut checks: Vec<_> = all.iter().map(|function| function.asks_cpu).collect();
    let (mut words, mut itself) = (HashSet::default(), checks.clone());
    for round in 0..4 {
        let tells: Vec<_> = all
            .iter()
            .zip(&checks)
            .map(|(function, &checks)| function.asks_cpu || checks && size(function) <= SMALL_FUNCTION)
            .collect();
        for (index, function) in all.iter().enumerate() {
            let asks = function.asks_cpu
                || calls[index].iter().any(|&(callee, kind)| {
                    tells[callee as usize] && (kind <= Use::Calls || all[callee as usize].asks_cpu)
                });
            itself[index] |= function.uses.iter().any(|&(address, kind)| {
                matches!(kind, Use::Reads | Use::TakesAddress) && words.contains(&(address / 4))
            });
            checks[index] |= asks || itself[index];
            let sets_up = function.asks_cpu || asks && round < 2 && size(function) <= SETUP_FUNCTION;
            for &(address, kind) in
                function.uses.iter().filter(|(address, _)| sets_up && binary.section_of(*address).is_none())
            {
                match kind {
                    Use::Writes => words.extend([address / 4, address / 4 + 1]),
                    Use::TakesAddress if function.asks_cpu || size(function) <= SMALL_FUNCTION => {
                        words.extend(address / 4..address.saturating_add(FIELD_REACH) / 4)
                    }
                    _ => {}
                }
            }
        }
    }
    (checks, itself)
}

impl Needs {
    pub fn all(need: Need, functions: &Functions) -> Self {
        Self {
            by_function: vec![[(need, need); 2]; functions.0.len()],
            can_check: false,
            explicit: Features::NONE,
        }
    }

    pub fn find(binary: &Binary, functions: &Functions) -> Self {
        use rayon::prelude::*;
        let all = &functions.0;
        // Go states its level, and checks for anything above it.
        if binary.is_go || all.iter().all(|function| function.features.is_empty()) {
            return Self {
                can_check: all.iter().any(|function| function.asks_cpu),
                ..Self::all(Need::Dispatched, functions)
            };
        }
        let calls: Vec<Vec<_>> = all
            .par_iter()
            .map(|function| {
                callees(functions, function).map(|(callee, kind)| (callee as u32, kind)).collect()
            })
            .collect();
        let (mut checks, checks_itself) = find_checks(binary, functions, &calls);
        let roots: Vec<_> = binary
            .roots
            .par_iter()
            .filter_map(|&(address, root)| Some((functions.holding(address)?, binary.refine(address, root))))
            .collect();
        roots.iter().filter(|(_, root)| *root == Root::Resolver).for_each(|&(index, _)| checks[index] = true);
        let can_check = checks.contains(&true);

        // The way to the part of a function that lies behind its conditions.
        let behind_condition = |way: Way, index: usize| match way {
            _ if checks[index] => way.min(Way::Checked),
            _ if all[index].has_legacy_sse && can_check => way.min(Way::Chosen),
            Way::AlwaysFromStart => Way::FromStart,
            Way::AlwaysFromExport => Way::FromExport,
            way => way,
        };
        let way_of = |root| match root {
            Root::Start | Root::Main => Way::AlwaysFromStart,
            Root::Export => Way::AlwaysFromExport,
            Root::Pointer => Way::Chosen,
            Root::Variant | Root::Resolver => Way::Checked,
        };
        let mut mains: HashSet<_> =
            roots.iter().filter(|(_, root)| *root == Root::Main).map(|(index, _)| *index).collect();
        let mut ways = vec![Way::None; all.len()];
        let mut pending: BinaryHeap<_> = roots.iter().map(|&(index, root)| (way_of(root), index)).collect();
        while let Some((way, index)) = pending.pop() {
            if way <= ways[index] {
                continue;
            }
            ways[index] = way;
            for &(callee, kind) in &calls[index] {
                let callee = callee as usize;
                let is_named = || {
                    can_check
                        && !all[callee].features.is_empty()
                        && binary.symbol_at(all[callee].start()).is_some_and(is_for_an_isa)
                };
                let onward = match kind {
                    Use::AlwaysCalls => way,
                    // The entry point hands `main` to libc, and Rust's `main` hands the program's to its runtime.
                    Use::TakesAddress
                        if mains.contains(&index) && all[index].is_straight && size(&all[index]) < 64 =>
                    {
                        mains.insert(callee);
                        way
                    }
                    _ if is_named() => way.min(Way::Checked),
                    _ => behind_condition(way, index),
                };
                pending.extend((onward > ways[callee]).then_some((onward, callee)));
            }
        }

        // Where most of what is called outright is AVX code, the whole file was compiled for it.
        let direct = || {
            all.iter().zip(&ways).filter(|(_, way)| **way >= Way::FromExport).map(|(function, _)| function)
        };
        let avx = Features::listed("avx");
        let is_pervasive =
            direct().filter(|function| function.features.intersects(avx) && !function.has_legacy_sse).count()
                > direct().filter(|function| function.has_legacy_sse).count() + 1;
        let chosen: Features = all
            .iter()
            .zip(&ways)
            .filter(|(_, way)| matches!(way, Way::Checked | Way::Chosen))
            .map(|(function, _)| function.features)
            .collect();
        let need = |way: Way, function: &Function| match way {
            Way::None => Need::Unreferenced,
            Way::Checked => Need::Dispatched,
            Way::Chosen if can_check => Need::Dispatched,
            // The answer of a check can travel in an object. If the file dispatches these features elsewhere, it does here.
            Way::FromExport if can_check && !is_pervasive => {
                if (function.features - chosen).is_empty() {
                    Need::Dispatched
                } else {
                    Need::Unsure
                }
            }
            _ => Need::Required,
        };
        let both = |way: Way, function| {
            let is_certain = way == Way::AlwaysFromStart || way == Way::FromStart && !can_check;
            (
                need(way, function),
                need(way, function).min(if is_certain { Need::Required } else { Need::Dispatched }),
            )
        };
        let by_function = ways
            .iter()
            .zip(all)
            .enumerate()
            .map(|(index, (&way, function))| {
                {
                    // A compiler gives a function one instruction set, so only assembly checks for its own AVX code.
                    let is_all_avx = function.features.intersects(avx)
                        && !function.has_legacy_sse
                        && !checks_itself[index];
                    [
                        both(way, function),
                        both(
                            if is_all_avx && way >= Way::FromStart {
                                Way::FromStart
                            } else {
                                behind_condition(way, index)
                            },
                            function,
                        ),
                    ]
                }
            })
            .collect();
        let explicit =
            Features::listed(EXPLICIT) | Features::listed(if can_check { CRYPTOGRAPHY } else { "" });
        Self { by_function, can_check, explicit }
    }

    /// A function's features, split by need.
    pub fn of(&self, index: usize, function: &Function) -> [(Features, Need); 4] {
        let [(first, first_explicit), (rest, rest_explicit)] = self.by_function[index];
        let (always, later) = (function.always, function.features - function.always);
        let ordinary = |features: Features| features - self.explicit;
        [
            (ordinary(always), first),
            (always - ordinary(always), first_explicit),
            (ordinary(later), rest),
            (later - ordinary(later), rest_explicit),
        ]
    }
}
