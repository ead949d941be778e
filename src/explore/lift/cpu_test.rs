//! Runs every modelled instruction on this CPU and in the lifter, with the same seeded operands.

use std::fmt::Write as _;
use std::process::Command;
use std::time::Instant;

use iced_x86::{Decoder, DecoderOptions};
use perfql_binary::{Elf, Image};

use super::flags::{Flag, Recipe};
use crate::Budget;
use crate::machine::Machine;
use crate::term::{Term, Terms};

const ROUNDS: usize = 60;
/// Words of state: 16 registers, the flags, ymm0 to ymm2, and the memory that rbx, rsi and rdi point into.
const FLAGS: usize = 16;
const VECTORS: usize = 17;
const MEMORY: usize = 29;
const WORDS: usize = 45;
const STATE: u64 = 0x4200_0000;
const STACK_POINTER: usize = 4;
const FLAG_BITS: [(Flag, u32); 5] =
    [(Flag::Carry, 0), (Flag::Parity, 2), (Flag::Zero, 6), (Flag::Sign, 7), (Flag::Overflow, 11)];
const REGISTERS: &str = "rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15";

/// Each line is mnemonics, then the operand lists that they all take. `A`, `C` and `D` are those registers and `M` is
/// memory, in each of the sizes given first. `X` and `Y` add AVX's forms of 128 and 256 bits, with `S` as the extra source.
const INSTRUCTIONS: &str = "
1248: add sub and or xor cmp test adc sbb mov : A, D | A, A | A, 5 | A, -3 | M, D | D, M | M, 7
1: add sub xor mov xchg : ah, dl | dl, ch
1248: inc dec neg not mul imul div idiv : C | M
1248: xchg xadd cmpxchg : C, D | M, D | A, D | D, D
1248: shl shr sar rol ror : A, cl | A, 1 | A, 0 | A, 7 | A, 19 | M, 3 | A, 32
248: imul : A, D | A, M | A, D, 1000 | A, M, -7
248: movzx movsx : A, dl | A, byte ptr [rbx]
48: movzx movsx : A, dx
8: movsxd : A, edx | A, dword ptr [rbx]
248: lea : A, [rcx+rdx*4-9] | A, [ecx+edx+5] | A, [rdx*8]
1: seto setno setb setae sete setne setbe seta sets setns setp setnp setl setge setle setg : A | M
248: cmovo cmovb cmovae cmove cmovne cmovbe cmova cmovs cmovp cmovl cmovge cmovle cmovg : A, D | A, M
14: cmp sub add test : A, D; setl r8b; setg r9b; setbe r10b; seta r11b; setge r12b; setle r13b
8: cbw cwde cdqe cwd cdq cqo stc clc cmc nop endbr64 pause lfence vzeroupper :
8: cqo; idiv : C
4: cdq; idiv : C
48: xor edx, edx; div : C
8: push : D; pop A | -5; pop A | M; pop A | rbp; mov rbp, rsp; lea rsp, [rsp - 32]; leave
48: shld shrd : A, D, cl | A, D, 1 | M, D, 13
48: bswap : A
248: movbe : A, M | M, A
248: bt bts btr btc : A, D | A, 37 | M, 9
248: bsf bsr tzcnt lzcnt popcnt : A, D | A, M
48: shlx shrx sarx bzhi bextr andn pdep pext mulx : A, D, C | A, A, C
48: rorx : A, D, 11
48: blsi blsr blsmsk : A, D
124: crc32 : eax, D
8: crc32 : A, D
48: movnti : M, A
8: movsb movsw movsq stosb stosd lodsb lodsq cmpsb cmpsd scasb scasw :
8: and ecx, 7; rep : movsb | movsd | stosq | stosb
8: and ecx, 7; repe : cmpsb | scasb
8: and ecx, 7; repne : cmpsb | scasb
8: and ecx, 7; inc ecx; 1: inc rax; loop : 1b
8: and ecx, 1; jrcxz : 1f; inc rax; 1: nop
4: cmp A, D; jl 1f; inc r8; 1: jp 2f; inc r9; 2: nop :
XY: pxor xorps xorpd por orps orpd pand andps andpd pandn andnps andnpd : V0, S V2 | V0, S [rbx]
XY: paddb paddw paddd paddq psubb psubw psubd psubq pmullw pmulld pmuludq pshufb : V0, S V2
XY: pcmpeqb pcmpeqw pcmpeqd pcmpeqq pcmpgtb pcmpgtw pcmpgtd pcmpgtq pminub pminud pmaxub pmaxud : V0, S V2 | V0, S V0
XY: punpcklbw punpcklwd punpckldq punpcklqdq punpckhbw punpckhwd punpckhdq punpckhqdq : V0, S V2 | V0, S [rbx]
XY: unpcklps unpcklpd unpckhps unpckhpd : V0, S V2
XY: psllw pslld psllq pslldq psrlw psrld psrlq psrldq psraw psrad : V0, S 3 | V0, S 40
XY: movaps movups movapd movupd movdqa movdqu : V0, V2 | V0, [rbx] | [rbx], V2
XY: lddqu movddup : V0, [rbx]
XY: movntdq : [rbx], V0
XY: pmovmskb movmskps movmskpd : eax, V2
XY: ptest : V0, V2 | V0, V0
XY: pshufd pshuflw pshufhw : V0, V2, 0x9c
XY: shufps shufpd palignr : V0, S V2, 0x9c | V0, S V2, 6 | V0, S V2, 21
X: movss movsd : V0, S V2 | V0, [rbx] | [rbx], V2
X: movd : V0, eax | eax, V2 | V0, [rbx] | [rbx], V2
X: movq : V0, rax | rax, V2 | V0, V2 | V0, [rbx] | [rbx], V2
X: movlps movlpd movhps movhpd : V0, S [rbx] | [rbx], V2
X: movlhps movhlps : V0, S V2
X: pinsrb pinsrw pinsrd : V0, S eax, 3 | V0, S [rbx], 1
X: pinsrq : V0, S rax, 1
X: pextrb pextrw pextrd : eax, V2, 3 | [rbx], V2, 1
X: pextrq : rax, V2, 1
X: addss addsd subss subsd mulss mulsd divss divsd sqrtss sqrtsd minss minsd maxss maxsd : V0, S V2 | V0, S [rbx]
XY: addps addpd subps subpd mulps mulpd divps divpd minps minpd maxps maxpd : V0, S V2
XY: sqrtps sqrtpd cvtdq2ps : V0, V2
X: cmpeqss cmpltsd cmpless cmpunordsd cmpneqsd cmpnltss cmpnlesd cmpordss cvtss2sd cvtsd2ss : V0, S V2 | V0, S [rbx]
XY: cmpleps cmpnltpd : V0, S V2
X: comiss comisd ucomiss ucomisd : V0, V2 | V0, V0 | V0, [rbx]
X: cvtsi2ss cvtsi2sd : V0, S eax | V0, S rax | V0, S dword ptr [rbx] | V0, S qword ptr [rbx]
X: cvttss2si cvttsd2si : eax, V2 | rax, V2 | rax, [rbx]
XY: pminsw pminsd pmaxsw pmaxsd : V0, S V2
XY: pmovsxbw pmovsxbd pmovsxbq pmovsxwd pmovsxwq pmovsxdq pmovzxbw pmovzxbd pmovzxbq pmovzxwd pmovzxwq pmovzxdq : V0, xmm2 | V0, [rbx]
8: blendvps blendvpd pblendvb : xmm1, xmm2, xmm0
8: vblendvps vblendvpd vpblendvb : xmm0, xmm1, xmm2, xmm0 | ymm0, ymm1, [rbx], ymm2
8: vfmadd132ss vfmadd213sd vfmadd231sd vfmsub132sd vfnmadd213ss vfnmsub231ss : xmm0, xmm1, xmm2 | xmm0, xmm1, [rbx]
8: vfmadd132ps vfmsub213pd vfnmadd231pd vfnmsub132ps : xmm0, xmm1, xmm2 | ymm0, ymm1, ymm2
8: vpbroadcastb vpbroadcastw vpbroadcastd vpbroadcastq vbroadcastss : xmm0, xmm2 | ymm0, xmm2 | ymm0, [rbx]
8: vextracti128 vextractf128 : xmm0, ymm2, 1 | [rbx], ymm2, 0
8: vinserti128 vinsertf128 : ymm0, ymm1, xmm2, 1 | ymm0, ymm1, [rbx], 0
";

/// Reads states, runs each through its case, and writes them back; all ones for a case that divides wrongly.
const DRIVER: &str = r#"
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
extern void (*const cases[])(void);
static sigjmp_buf failed;
static void fail(int signal) { siglongjmp(failed, signal); }
int main(void) {
    char *state = mmap((void *)STATE, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) + OFFSET;
    signal(SIGFPE, fail);
    for (volatile long run = 0; fread(state, 8, WORDS, stdin) == WORDS; run++) {
        if (sigsetjmp(failed, 1)) memset(state, 0xff, 8 * WORDS); else cases[run / ROUNDS]();
        fwrite(state, 8, WORDS, stdout);
    }
}
"#;
/// Puts the memory operand on a 32-byte boundary.
const OFFSET: u64 = 256 - MEMORY as u64 * 8;

fn cases() -> Vec<String> {
    let mut cases = Vec::new();
    for line in INSTRUCTIONS.trim().lines() {
        let (sizes, rest) = line.split_once(": ").unwrap();
        let (mnemonics, operands) = rest.rsplit_once(" :").unwrap();
        let mnemonics: Vec<&str> =
            if mnemonics.contains(';') { vec![mnemonics] } else { mnemonics.split(' ').collect() };
        for text in
            mnemonics.iter().flat_map(|mnemonic| operands.split('|').map(move |list| format!("{mnemonic} {list}")))
        {
            let sized = |[a, c, d, size]: [&str; 4]| {
                text.replace('A', a).replace('C', c).replace('D', d).replace('M', &format!("{size} ptr [rbx]"))
            };
            let vector = |prefix, name, source| format!("{prefix}{}", text.replace('S', source).replace('V', name));
            cases.extend(sizes.chars().flat_map(|size| match size {
                '1' => vec![sized(["al", "cl", "dl", "byte"])],
                '2' => vec![sized(["ax", "cx", "dx", "word"])],
                '4' => vec![sized(["eax", "ecx", "edx", "dword"])],
                '8' => vec![sized(["rax", "rcx", "rdx", "qword"])],
                'X' => vec![vector("", "xmm", ""), vector("v", "xmm", "V1,")],
                _ => vec![vector("v", "ymm", "V1,")],
            }));
        }
    }
    cases
}

fn word_address(word: usize) -> u64 {
    STATE + OFFSET + word as u64 * 8
}

fn assembly(cases: &[String]) -> String {
    let registers = || REGISTERS.split(' ').enumerate().filter(|(at, _)| *at != STACK_POINTER);
    let operand = |word| format!("ds:[{}]", word_address(word));
    let vectors = || (0..3).map(|at| (format!("ymm{at}"), operand(VECTORS + 4 * at)));
    let mut text = format!(".intel_syntax noprefix\n.text\nload:\npush qword ptr {}\npopfq\n", operand(FLAGS));
    registers().for_each(|(at, name)| writeln!(text, "mov {name}, {}", operand(at)).unwrap());
    vectors().for_each(|(name, place)| writeln!(text, "vmovdqu {name}, {place}").unwrap());
    writeln!(text, "ret\nsave:\npushfq\npop qword ptr {}", operand(FLAGS)).unwrap();
    registers().for_each(|(at, name)| writeln!(text, "mov {}, {name}", operand(at)).unwrap());
    vectors().for_each(|(name, place)| writeln!(text, "vmovdqu {place}, {name}").unwrap());
    text += "pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx; ret\n";
    for (at, case) in cases.iter().enumerate() {
        writeln!(text, "case{at}: push rbx; push rbp; push r12; push r13; push r14; push r15; call load").unwrap();
        writeln!(text, "begin{at}: {case}\nend{at}: jmp save").unwrap();
    }
    text += ".section .note.GNU-stack\n.data\n.globl cases\ncases:\n";
    (0..cases.len()).for_each(|at| writeln!(text, ".quad case{at}").unwrap());
    text
}

fn random_number(random: &mut fastrand::Rng) -> f64 {
    let ordinary = random.f64() * 2f64.powi(random.i32(0..70) - 4);
    let edges = [0.0, 1.0, f64::INFINITY, 2f64.powi(31), 2f64.powi(63), ordinary, ordinary, ordinary];
    random.choice(edges).unwrap() * if random.bool() { 1.0 } else { -1.0 }
}

fn random_state(random: &mut fastrand::Rng) -> [u64; WORDS] {
    let mut last = 0;
    let mut state = [0; WORDS].map(|_| {
        last = match random.u8(..10) {
            0 => last,
            1 => random.u64(..3),
            2 => random.u64(..70).wrapping_neg(),
            3 => (1u64 << [7, 15, 31, 63][random.usize(..4)]) - random.u64(..2),
            4 => random.u64(..) >> random.u32(..64),
            5 => random_number(random).to_bits(),
            6 => [0, 32].map(|low| u64::from((random_number(random) as f32).to_bits()) << low).iter().sum(),
            _ => random.u64(..),
        };
        last
    });
    state[FLAGS] = FLAG_BITS.iter().map(|(_, bit)| u64::from(random.bool()) << bit).sum();
    (state[3], state[6], state[7]) = (word_address(MEMORY), word_address(MEMORY), word_address(MEMORY + 8));
    state
}

/// The state after the lifted code, with `None` for what it calls unknown; nothing where it finds a division fault.
fn lift(code: &[u8], before: &[u64; WORDS], symbolic: bool) -> Option<Vec<Option<u64>>> {
    let (terms, image) = (Terms::default(), Image::of_code(&[]));
    let mut machine = Machine::new(&terms, &image, &Budget { conflicts: 1, ..Budget::default() }, Instant::now());
    let value = |value: u64, width| if symbolic { terms.input(width, value) } else { terms.constant(value, width) };
    let words = before.map(|word| value(word, 64));
    machine.state.registers.copy_from_slice(&words[..16]);
    machine.state.registers[STACK_POINTER] = terms.constant(crate::memory::ENTRY_STACK_POINTER, 64);
    FLAG_BITS
        .iter()
        .for_each(|(flag, bit)| machine.state.flags[*flag as usize] = Recipe::Bit(value(before[FLAGS] >> bit & 1, 1)));
    for (half, pair) in words[VECTORS..MEMORY].chunks(2).enumerate() {
        machine.state.vectors[half / 2][half % 2] = terms.concat(pair[1], pair[0]);
    }
    (MEMORY..WORDS).for_each(|word| machine.state.memory.set(word_address(word), words[word], 8));
    while let Some(rest) = code.get(machine.state.pc as usize..).filter(|rest| !rest.is_empty()) {
        machine.execute(&Decoder::with_ip(64, rest, machine.state.pc, DecoderOptions::NONE).decode()).ok()?;
    }
    assert_eq!(machine.state.reason, None);
    if !machine.state.model.is_empty() {
        return None;
    }
    let mut after: Vec<Term> = machine.state.registers.to_vec();
    after.extend(
        machine.state.vectors[..3].iter().flatten().flat_map(|half| [0, 64].map(|low| terms.extract(*half, low, 64))),
    );
    after.extend((MEMORY..WORDS).map(|word| machine.load(terms.constant(word_address(word), 64), 64).ok().unwrap()));
    after.extend(FLAG_BITS.map(|(flag, _)| machine.flag(flag)));
    Some(after.into_iter().map(|term| (!terms.is_unknown(term)).then(|| machine.evaluate(term) as u64)).collect())
}

#[test]
fn the_lifter_agrees_with_the_cpu() {
    if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("fma")) {
        return eprintln!("skipped: this CPU lacks AVX2, BMI2 or FMA");
    }
    let (cases, folder, mut random) = (cases(), tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(7));
    let states: Vec<[u64; WORDS]> = (0..cases.len() * ROUNDS).map(|_| random_state(&mut random)).collect();
    let file = |name| folder.path().join(name);
    std::fs::write(file("cases.s"), assembly(&cases)).unwrap();
    std::fs::write(file("driver.c"), DRIVER).unwrap();
    std::fs::write(file("states"), states.iter().flatten().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())
        .unwrap();
    let constants = [
        format!("-DSTATE={STATE}"),
        format!("-DOFFSET={OFFSET}"),
        format!("-DWORDS={WORDS}"),
        format!("-DROUNDS={ROUNDS}"),
    ];
    let built =
        Command::new("cc").current_dir(&folder).args(constants).args(["-no-pie", "driver.c", "cases.s"]).status();
    assert!(built.unwrap().success());
    let output = Command::new(file("a.out")).stdin(std::fs::File::open(file("states")).unwrap()).output().unwrap();
    let results: Vec<u64> = output.stdout.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    assert_eq!(results.len(), states.len() * WORDS, "{}", output.status);
    let elf = Elf::parse(std::sync::Arc::new(std::fs::read(file("a.out")).unwrap())).unwrap();

    for (at, case) in cases.iter().enumerate() {
        let [begin, end] = ["begin", "end"].map(|label| elf.find_function(&format!("{label}{at}")).unwrap().address);
        let code = &elf.bytes_at(begin).unwrap()[..(end.0 - begin.0) as usize];
        for round in at * ROUNDS..(at + 1) * ROUNDS {
            let (before, real) = (&states[round], &results[round * WORDS..][..WORDS]);
            let lifted = lift(code, before, round % 3 != 0);
            assert_eq!(lifted.is_none(), real[FLAGS] == u64::MAX, "whether `{case}` faults on {before:x?}");
            let flags = FLAG_BITS.map(|(_, bit)| real[FLAGS] >> bit & 1);
            let real = [&real[..FLAGS], &real[VECTORS..], &flags].concat();
            for (word, (lifted, real)) in
                lifted.into_iter().flatten().zip(real).enumerate().filter(|(at, _)| *at != STACK_POINTER)
            {
                let is_undefined_flag = lifted.is_none() && word >= WORDS - 1;
                assert!(
                    lifted == Some(real) || is_undefined_flag,
                    "`{case}`: word {word} is {lifted:x?}, not {real:x}, on {before:x?}"
                );
            }
        }
    }
}
