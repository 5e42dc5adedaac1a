//! Finds the faulting instruction in a log, whatever stands around it.

use crate::isa::Fragment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// From the start of the executable mapping, which has this size.
    InMapping {
        offset: u64,
        size: u64,
    },
    InFile(u64),
    /// As the ELF file has it.
    Address(u64),
}

#[derive(Debug, PartialEq)]
pub enum Clue {
    /// From the faulting instruction on.
    Bytes(Vec<u8>),
    Text(Fragment),
    Place {
        object: String,
        position: Position,
    },
}

pub fn is_from_valgrind(text: &str) -> bool {
    text.contains("->IR") || text.contains("unhandled instruction")
}

pub fn is_from_32_bit(text: &str) -> bool {
    ["x86->IR", "EIP:", "EIP=", "linux-x86)", "linux/386", "i686", "i386"]
        .iter()
        .any(|mark| text.contains(mark))
}

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// The hex number that `text` starts with.
fn leading(text: &str) -> Option<u64> {
    number(
        text.trim_start()
            .trim_start_matches("0x")
            .split(|letter: char| !letter.is_ascii_hexdigit())
            .next()?,
    )
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| letter.is_whitespace() || ",;`'\"“”‘’{}[]*|".contains(letter))
        .filter(|word| !word.is_empty())
}

/// `c5`, `0xC5`, `0x8` and `c5h`.
fn byte(word: &str) -> Option<u8> {
    let word = word.trim_end_matches('.').to_lowercase();
    let digits =
        word.strip_prefix("0x").or(word.strip_suffix('h')).or(Some(&*word).filter(|word| word.len() == 2))?;
    u8::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

fn bytes_from(text: &str) -> Vec<u8> {
    words(text).map_while(byte).collect()
}

/// A terminal may have broken a line in the middle of `0x48`.
fn unwrapped(text: &str) -> String {
    let join = |text: String, line: &str| {
        let (before, after) =
            (text.rsplit(' ').next().unwrap_or_default(), line.split(' ').next().unwrap_or_default());
        let word = format!("{before}{after}");
        let is_broken = word.len() <= 4 && word.starts_with("0x") && byte(&word).is_some() && after != "0";
        format!("{text}{}{line}", if is_broken { "" } else { " " })
    };
    text.lines().filter(|line| !line.is_empty()).fold(String::new(), join)
}

/// The signal that a log names, if that is not SIGILL.
pub fn other_signal(text: &str) -> Option<&'static str> {
    let is_illegal = ["SIGILL", "llegal instruction", "invalid opcode", "unhandled instruction"]
        .iter()
        .any(|mark| text.contains(mark));
    let others = [
        ("SIGSEGV", "SIGSEGV"),
        ("segfault at", "SIGSEGV"),
        ("SIGBUS", "SIGBUS"),
        ("SIGFPE", "SIGFPE"),
        ("SIGABRT", "SIGABRT"),
    ];
    others.into_iter().find(|(mark, _)| !is_illegal && text.contains(mark)).map(|(_, name)| name)
}

fn some(bytes: Vec<u8>) -> Option<Clue> {
    (!bytes.is_empty()).then_some(Clue::Bytes(bytes))
}

pub fn read(text: &str) -> Option<Clue> {
    let text = &anstream::adapter::strip_str(text)
        .to_string()
        .replace("\\n", "\n")
        .replace("\\t", "\t")
        .replace("&lt;", "<")
        .replace("&gt;", ">")
        .replace('\r', "\n");
    let after = |mark: &'static str| text.split(mark).skip(1);
    let labelled = || {
        after("instruction bytes:").find_map(|rest| {
            // The list may have been wrapped, but a number that merely follows it is no part of it.
            let rest = unwrapped(&rest.lines().take(8).collect::<Vec<_>>().join("\n").replace("\n>", " "));
            let has_prefix = |word: &str| word.to_lowercase().starts_with("0x");
            let style = has_prefix(words(&rest).next()?);
            some(words(&rest).take_while(|word| has_prefix(word) == style).map_while(byte).collect())
        })
    };
    let julia =
        || after("Invalid instruction at ").find_map(|rest| some(bytes_from(rest.split_once(':')?.1)));
    let kernel = || {
        let is_marked =
            |at: &usize| text[*at..].get(3..4) == Some(">") && text[*at..].get(1..3).and_then(byte).is_some();
        let at = text.match_indices('<').map(|(at, _)| at).find(|at| {
            is_marked(at)
                && text[..*at].lines().last().is_some_and(|line| {
                    words(line).last().is_some_and(|word| byte(word).is_some() || word == "Code:")
                })
        })?;
        some(bytes_from(&text[at..].replacen(['<', '>'], " ", 2)))
    };
    labelled()
        .or_else(julia)
        .or_else(kernel)
        .or_else(|| jvm_dump(text))
        .or_else(|| listing(text))
        .or_else(|| place(text))
        .or_else(|| bare(text))
}

/// The address that a line of a dump starts with, and what follows its colon.
fn dump_line(line: &str) -> Option<(u64, &str)> {
    let line =
        line.rsplit_once("=>").map_or(line, |(_, rest)| rest).trim_start_matches([' ', '\t', '>', '`', '#']);
    let (head, rest) = line.split_once(">:").or(line.split_once(':'))?;
    let address =
        head.split([' ', '<']).next().filter(|address| address.len() >= 4 || rest.starts_with('\t'))?;
    Some((number(address)?, rest))
}

fn jvm_dump(text: &str) -> Option<Clue> {
    let dump = text.split_once("Instructions: (pc=")?.1;
    let pc = leading(dump)?;
    let lines = dump
        .lines()
        .skip(1)
        .filter(|line| !line.is_empty())
        .map_while(|line| dump_line(line.get(line.find("0x")?..)?));
    let all = lines.flat_map(|(address, rest)| {
        (0..).map(move |index| address.wrapping_add(index)).zip(bytes_from(rest))
    });
    some(all.filter(|(address, _)| *address >= pc).map(|(_, byte)| byte).take(32).collect())
}

/// gdb's `x/i`, `x/b` and `disassemble /r`, and objdump's lines.
fn listing(text: &str) -> Option<Clue> {
    let marked = text.lines().position(|line| line.contains("=>") && dump_line(line).is_some());
    let lines: Vec<_> = text
        .lines()
        .skip(marked.unwrap_or(0))
        .filter_map(dump_line)
        .filter(|(_, rest)| rest.starts_with([' ', '\t']))
        .collect();
    let (first, rest) = lines
        .iter()
        .position(|(_, rest)| !bytes_from(rest).is_empty() || Fragment::from_text(rest).is_some())
        .filter(|&at| at == 0 || marked.is_none())
        .map(|at| (at, lines[at].1))?;
    let (mut bytes, start) = (bytes_from(rest), lines[first].0);
    for (address, rest) in &lines[first + 1..] {
        if !bytes.is_empty() && *address == start.wrapping_add(bytes.len() as u64) {
            bytes.extend(bytes_from(rest));
        }
    }
    some(bytes).or_else(|| Fragment::from_text(rest).map(Clue::Text))
}

fn place(text: &str) -> Option<Clue> {
    let kernel = |line: &str| {
        let ip = leading(line.split_once(" ip:").or(line.split_once(" ip "))?.1)?;
        let (object, mapping) = line.split(" in ").nth(1)?.split_once('[')?;
        let (first, size) = mapping.split_once('+')?;
        let position = match first.split_once(',') {
            Some((offset, _)) => Position::InFile(number(offset)?),
            None => Position::InMapping { offset: ip.checked_sub(number(first)?)?, size: leading(size)? },
        };
        Some(Clue::Place { object: object.into(), position })
    };
    // The JVM's `C  [libx.so+0x1234]`, and the backtraces of glibc and sanitizers.
    let frame = |line: &str| {
        let (object, address) = line.split_once("+0x")?;
        let object = object
            .trim_end_matches('(')
            .rsplit(['[', '(', ' '])
            .next()
            .filter(|object| object.contains(['.', '/']))?;
        Some(Clue::Place { object: object.into(), position: Position::Address(leading(address)?) })
    };
    let program_counter = |line: &str| {
        Some(Clue::Place {
            object: "the program".into(),
            position: Position::Address(leading(line.split_once("PC=")?.1)?),
        })
    };
    let traps = text.lines().filter(|line| line.contains("invalid opcode")).chain(text.lines());
    traps
        .filter_map(kernel)
        .next()
        .or_else(|| text.lines().find_map(frame))
        .or_else(|| text.lines().find_map(program_counter))
}

fn bare(text: &str) -> Option<Clue> {
    let text = text.replace("b'\\x", "\\x").replace("\\x", " 0x").replace(".byte", " ");
    let run_together = |word: &str| {
        let digits = word.trim_start_matches("0x");
        (0..digits.len())
            .step_by(2)
            .map(|at| digits.get(at..at + 2).and_then(byte))
            .collect::<Option<Vec<_>>>()
    };
    let word = |word: &str| byte(word).map(|byte| vec![byte]).or_else(|| run_together(word));
    let whole = words(&text.replace(['-', ':'], " "))
        .filter(|word| !matches!(*word, "text" | "hex"))
        .map(word)
        .collect::<Option<Vec<_>>>();
    // Among other words, the longest run of bytes; but not the digits of a date or a process number.
    let runs = text.lines().flat_map(|line| {
        let found: Vec<_> = words(line)
            .map(|one| {
                byte(one).map(|byte| vec![byte]).or_else(|| {
                    run_together(one).filter(|_| {
                        !one.starts_with("0x")
                            && one.len() >= 6
                            && !one.bytes().all(|digit| digit.is_ascii_digit())
                    })
                })
            })
            .collect();
        found
            .split(Option::is_none)
            .map(|run| run.iter().flatten().flatten().copied().collect::<Vec<_>>())
            .collect::<Vec<_>>()
    });
    let has_time = text.split_whitespace().count() > 1 && text.contains(':');
    let longest = runs.filter(|run| run.len() >= 2).max_by_key(Vec::len);
    some(whole.filter(|_| !has_time).map(|parts| parts.concat()).or(longest)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_bytes_are_found_in_every_kind_of_paste() {
        let pastes = [
            "c5 f1 ef c9",
            "C5F1EFC9",
            "instruction bytes: 0xC5 0\nxF1 0xE\r\nF 0xC9\n48 more",
            "0xc5f1efc9",
            "0xC5, 0xF1, 0xEF, 0xC9",
            r"b'\xc5\xf1\xef\xc9'",
            "c5-f1-ef-c9",
            "c5:f1:ef:c9",
            ".byte 0xc5,0xf1,0xef,0xc9",
            "```text\r\nc5 f1\r\nef c9\r\n```",
            "2027-01-02 10:11:12 app[1234] died at `c5 f1 ef c9` again",
            "==12== x\nvex amd64->IR: unhandled instruction bytes: 0xC5 0xF1\n0xEF 0xC9\nvex amd64->IR:   REX=0",
            "Jan 12 10:11:12 h kernel: [ 12.34] Code: 48 89 e5 <c5> f1 ef c9\r\n[ 12.35] RSP: 0018",
            "SIGILL: illegal instruction\nPC=0x46 m=0\n\x1b[31minstruction bytes: 0xc5 0xf1 0xef 0xc9\x1b[0m\n\ngoroutine 1",
            "Invalid instruction at 0x7f0000001157: 0xc5, 0xf1, 0xef, 0xc9\n\nsignal (4)",
            "# C  [libx.so+0x1234]\nInstructions: (pc=0x00007f0000001002)\n0x00007f0000000ff0:   00 01\n0x00007f0000001000:   90 90 c5 f1 ef c9 \n\nRegister",
            "   0x401132 <a::b+0>:\t90\tnop\n=> 0x401136 <a::b+4>:\tc5 f1 ef c9\tvpxor  %xmm1,%xmm1,%xmm1",
            "(gdb) x/4xb $pc\n0x401136 <main+4>:\t0xc5\t0xf1\n0x401138 <main+6>:\t0xef\t0xc9",
            "  401136:\tc5 f1 ef c9          \tvpxor  %xmm1,%xmm1,%xmm1",
        ];
        for paste in pastes {
            assert_eq!(read(paste), Some(Clue::Bytes(vec![0xc5, 0xf1, 0xef, 0xc9])), "{paste}");
        }
        for paste in ["Illegal instruction (core dumped)", "2027-01-02 10:11:12 it died", ""] {
            assert_eq!(read(paste), None, "{paste}");
        }
        let mut random = fastrand::Rng::with_seed(12);
        let mangle = |_| {
            pastes[random.usize(..pastes.len())]
                .chars()
                .filter_map(|letter| {
                    [Some(letter), None, Some('é'), Some('<')][random.usize(..40).saturating_sub(36)]
                })
                .collect::<String>()
        };
        assert!((0..3000).map(mangle).filter(|paste| read(paste).is_some()).count() > 1000);
    }
}
