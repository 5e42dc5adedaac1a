//! What can be said of an instruction from too few of its bytes, or from its text alone.

use iced_x86::{Code, EncodingKind, Instruction};

use super::{Features, Mode, Printer, Syntax, Width, decoder, mnemonic_name, operand_width};

const LONGEST: usize = 15;
/// Different ways to go on, which between them change every field that is missing.
const FILLERS: [u8; 8] = [0x00, 0x11, 0xc1, 0xff, 0x58, 0xd2, 0x7c, 0x48];

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Fragment {
    /// With `..` for whatever the missing bytes would decide.
    pub text: String,
    pub mnemonic: Option<&'static str>,
    pub length: Option<usize>,
    pub truncated: bool,
    pub width: Option<Width>,
    pub features: Features,
}

fn agreed<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|first| values.all(|value| value == *first))
}

/// What all of these spellings of an operand share.
fn common_operand(spellings: &[String]) -> String {
    let first = &spellings[0];
    if let Some(same) = agreed(spellings.iter()) {
        return same.clone();
    }
    let shared = (0..first.len())
        .take_while(|&at| spellings.iter().all(|other| other.get(..=at) == first.get(..=at)))
        .count();
    match first[..shared].find('[') {
        Some(open) => {
            // A name counts only if it is whole in every spelling.
            let is_whole = spellings.iter().all(|other| other[shared..].starts_with([']', '+', '-']));
            let known = if is_whole {
                &first[..shared]
            } else {
                first[..shared].rfind(['+', '-']).map_or(&first[..=open], |sign| &first[..sign])
            };
            format!("{known}{}..]", if known.ends_with('[') { "" } else { "+" })
        }
        None => "..".into(),
    }
}

impl Fragment {
    /// `None` for bytes that no CPU accepts, however they go on.
    pub fn decode(bytes: &[u8], mode: Mode, syntax: Syntax) -> Option<Self> {
        let bytes = &bytes[..bytes.len().min(LONGEST)];
        let complete = |(next, filler): (u8, u8)| {
            decoder(&[bytes, &[next], &[filler; LONGEST]].concat(), 0, mode).decode()
        };
        let is_cut_short = decoder(bytes, 0, mode).decode().is_invalid();
        let endings = (0..=u8::MAX)
            .flat_map(|next| FILLERS.map(|filler| (next, filler)))
            .take(if is_cut_short { usize::MAX } else { 1 });
        let candidates: Vec<Instruction> =
            endings.map(complete).filter(|candidate| !candidate.is_invalid()).collect();
        let mnemonic = agreed(candidates.iter().map(Instruction::mnemonic));
        let mut printer = Printer::new(syntax);
        let texts: Vec<_> = candidates.iter().map(|candidate| printer.print(candidate)).collect();
        let text = match (agreed(texts.iter()), mnemonic) {
            (Some(text), _) => text.clone(),
            (None, None) => "..".into(),
            (None, Some(mnemonic)) => {
                let operands: Vec<_> =
                    candidates.iter().map(|candidate| printer.operands(candidate)).collect();
                let count = operands.iter().map(Vec::len).min().unwrap_or(0);
                let each = (0..count).map(|index| {
                    common_operand(&operands.iter().map(|list| list[index].clone()).collect::<Vec<_>>())
                });
                format!("{} {}", mnemonic_name(mnemonic), each.collect::<Vec<_>>().join(","))
            }
        };
        let shared = candidates.iter().map(Features::of).reduce(|all, one| all & one)?;
        let by_prefix = match agreed(candidates.iter().map(Instruction::encoding)) {
            Some(EncodingKind::EVEX) if mnemonic.is_none() => Features::listed("avx512f"),
            _ => Features::NONE,
        };
        Some(Self {
            text,
            mnemonic: mnemonic.map(mnemonic_name),
            length: agreed(candidates.iter().map(Instruction::len)).filter(|_| mnemonic.is_some()),
            truncated: is_cut_short,
            width: agreed(candidates.iter().map(operand_width)).filter(|_| mnemonic.is_some()),
            features: if mnemonic.is_some() { shared } else { by_prefix },
        })
    }

    /// From a disassembly in either syntax: the oldest encoding that could have given that text.
    pub fn from_text(text: &str) -> Option<Self> {
        let text =
            text.split(['#', '<']).next()?.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let word = text.split(' ').find(|word| !matches!(*word, "lock" | "rep" | "{vex}" | "{evex}"))?;
        // AT&T adds a size, and both syntaxes write an immediate into names such as `vcmpltps`.
        let mut names = vec![word.to_owned(), word.get(..word.len().saturating_sub(1))?.to_owned()];
        names.truncate(if word.ends_with(['b', 'w', 'l', 'q', 'x', 'y']) { 2 } else { 1 });
        for stem in ["vpcom", "vpcmp", "vcmp", "cmp", "vpclmul", "pclmul"]
            .into_iter()
            .filter(|stem| word.starts_with(stem))
        {
            names.extend(
                [3, 2, 1]
                    .into_iter()
                    .filter_map(|kept| Some(format!("{stem}{}", word.get(word.len() - kept..)?))),
            );
        }
        let has = |part: &str| text.contains(part);
        let width = [("tmm", Width::Amx), ("zmm", Width::V512), ("ymm", Width::V256), ("xmm", Width::V128)]
            .into_iter()
            .find(|(name, _)| has(name));
        let is_high = (16..32).any(|number| has(&format!("mm{number}")));
        let needs_evex = has("zmm") || has("{k") || has("{%k") || has("{1to") || is_high;
        let fits = |code: &Code| {
            let (info, form) = (code.op_code(), format!("{code:?}"));
            let is_same_width = width.is_none_or(|(name, _)| form.contains(name))
                && ["ymm", "zmm"].iter().all(|name| has(name) || !form.contains(name));
            info.mode64() && is_same_width && (!needs_evex || info.encoding() == EncodingKind::EVEX)
        };
        let of_name = |name: &str| {
            Code::values()
                .skip(1)
                .filter(|code| mnemonic_name(code.mnemonic()) == name)
                .filter(fits)
                .min_by_key(|code| (code.encoding() as u8, Features::needed_by(*code)))
        };
        let code = names.iter().find_map(|name| of_name(name))?;
        let is_scalar = super::width::works_on_one_element(code.mnemonic());
        let width = width.filter(|_| !is_scalar).map_or(Width::Scalar, |(_, width)| width);
        Some(Self {
            mnemonic: Some(mnemonic_name(code.mnemonic())),
            length: None,
            truncated: false,
            width: Some(width),
            features: Features::needed_by(code),
            text,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::hex;

    #[test]
    fn a_cut_instruction_never_says_more_than_the_whole_one() {
        let mut random = fastrand::Rng::with_seed(11);
        let mut checked = 0;
        while checked < 80 {
            let start = [&[0x62, 0xf1][..], &[0xc4, 0xe3], &[0xc5], &[0x0f]][random.usize(..4)];
            let bytes: Vec<u8> = start.iter().copied().chain((0..13).map(|_| random.u8(..))).collect();
            let Some(Fragment { text, length: Some(length), features, mnemonic, .. }) =
                Fragment::decode(&bytes, Mode::Bits64, Syntax::Intel)
            else {
                continue;
            };
            let cut = Fragment::decode(&bytes[..length - 1], Mode::Bits64, Syntax::Intel).unwrap();
            assert!(
                cut.truncated
                    && (cut.mnemonic.is_none()
                        || cut.mnemonic == mnemonic && (cut.features - features).is_empty()),
                "{cut:?} of {text}"
            );
            let operands = cut.text.split_once(' ').map_or("", |(_, operands)| operands);
            assert!(
                operands
                    .split(',')
                    .all(|operand| text.contains(operand.split("..").next().unwrap().trim_end_matches('+'))),
                "{cut:?} of {text}"
            );
            checked += 1;
        }
        assert_eq!(Fragment::decode(&hex("66c5f057c9"), Mode::Bits64, Syntax::Intel), None);
    }
}
