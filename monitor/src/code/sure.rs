//! The part of a function that is certainly code. A probe in data would change what a program computes.

use iced_x86::{FlowControl, Instruction, OpKind};

use super::{Binary, Function};
use crate::isa::{jump_target, stops};

/// Each instruction of the function, and whether it is sure.
pub fn sure_instructions(function: &Function, binary: &Binary) -> Vec<(Instruction, bool)> {
    let mut all: Vec<_> =
        function.instructions(binary).into_iter().map(|instruction| (instruction, false)).collect();
    if !function.has_sure_start(binary) {
        return all;
    }
    // What the function refers to within itself, other than by a branch, may be a table.
    let inside = function.start() + 1..function.end();
    let operands = all.iter().flat_map(|(instruction, _)| {
        [instruction.memory_displacement64(), instruction.try_immediate(1).unwrap_or(0)]
            .map(|value| (instruction, value))
    });
    let is_address = |(instruction, value): &(&Instruction, u64)| {
        instruction.op0_kind() != OpKind::NearBranch64
            && inside.contains(value)
            && (binary.is_fixed || instruction.is_ip_rel_memory_operand())
    };
    let tables: Vec<_> = operands.filter(is_address).map(|(_, value)| value).collect();
    let first_table = tables.iter().copied().min().unwrap_or(u64::MAX);
    spread(&mut all, 0, &tables, function.outer_end());
    let has_switch = all.iter().any(|(instruction, is_sure)| {
        *is_sure
            && instruction.flow_control() == FlowControl::IndirectBranch
            && !instruction.is_ip_rel_memory_operand()
    });
    let mut start = 0;
    while start < all.len() {
        let end = (start..all.len())
            .find(|&index| all[index].1 || stops(&all[index].0))
            .map_or(all.len(), |last| last + 1);
        // A landing pad calls or jumps to known code, which data all but never does.
        let leads_to_code = |(instruction, is_sure): &(Instruction, bool)| {
            let target = instruction.near_branch_target();
            let is_known = if instruction.len() >= 5 {
                binary.section_of(target).is_some()
            } else {
                index_of(&all, target).is_some_and(|index| all[index].1)
            };
            !is_sure && instruction.op0_kind() == OpKind::NearBranch64 && is_known
        };
        if !all[start].1
            && !tables.contains(&all[start].0.ip())
            && (has_switch && all[end - 1].0.next_ip() <= first_table
                || all[start..end].iter().any(leads_to_code))
        {
            spread(&mut all, start, &tables, function.outer_end());
        }
        start = end;
    }
    all
}

fn index_of(all: &[(Instruction, bool)], address: u64) -> Option<usize> {
    all.binary_search_by_key(&address, |(instruction, _)| instruction.ip()).ok()
}

fn spread(all: &mut [(Instruction, bool)], from: usize, tables: &[u64], end: u64) {
    let mut paths = vec![from];
    while let Some(index) = paths.pop() {
        if let Some((instruction, is_sure @ false)) = all.get_mut(index) {
            *is_sure = true;
            // A call over some bytes is a way to get their address.
            let called = Some(instruction.near_branch_target()).filter(|target| {
                instruction.is_call_near() && (instruction.next_ip() + 1..end).contains(target)
            });
            let next = Some(instruction.next_ip())
                .filter(|next| !stops(instruction) && called.is_none() && !tables.contains(next));
            let onward = [jump_target(instruction), called, next];
            paths.extend(onward.into_iter().flatten().filter_map(|address| index_of(all, address)));
        }
    }
}
