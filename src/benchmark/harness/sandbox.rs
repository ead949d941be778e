//! Has the kernel keep a process from changing anything outside itself, with a seccomp filter.
//!
//! The filter is a list of what is allowed. Any other system call stops the process before it has an effect. Shared
//! mappings are made read-only, since a store to one needs no system call.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data};
use perfql_base::{Result, refuse};
use perfql_inject::{Process, Remote};
use perfql_linux::launch::Exit;
use perfql_linux::sysfs;
use perfql_linux::tracee::End;

use crate::codegen::state::OWN_CALL_MARK;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const STANDARD_STREAMS: [u32; 2] = [1, 2];
/// The bits of a futex operation that say which one it is.
const FUTEX_COMMAND: u32 = 0x7f;
const SYSCALL_SIZE: u64 = 2;

/// System calls that read or change nothing but the process itself.
const HARMLESS: [i64; 29] = [
    libc::SYS_clock_gettime,
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_mincore,
    libc::SYS_clock_getres,
    libc::SYS_gettimeofday,
    libc::SYS_time,
    libc::SYS_times,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_sched_yield,
    libc::SYS_sched_getaffinity,
    libc::SYS_getcpu,
    libc::SYS_getpid,
    libc::SYS_getppid,
    libc::SYS_gettid,
    libc::SYS_getuid,
    libc::SYS_geteuid,
    libc::SYS_getgid,
    libc::SYS_getegid,
    libc::SYS_getrusage,
    libc::SYS_getrandom,
    libc::SYS_uname,
    libc::SYS_sysinfo,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_exit_group,
];
/// Those that only look at files.
const LOOKING: [i64; 8] = [
    libc::SYS_stat,
    libc::SYS_lstat,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_access,
    libc::SYS_readlink,
    libc::SYS_getcwd,
];
/// What a thread needs to start and to end.
const THREADING: [i64; 5] =
    [libc::SYS_futex, libc::SYS_set_robust_list, libc::SYS_rseq, libc::SYS_sigaltstack, libc::SYS_exit];

/// What is allowed besides the harmless calls.
#[derive(Clone, Copy)]
pub struct Policy {
    /// Descriptors up to this one were the program's before it was confined, and others may share their positions.
    highest_descriptor: u32,
    has_shared_memory: bool,
    /// For standard output and standard error: whether it may be written to.
    may_print: [bool; 2],
    may_read_files: bool,
    may_start_threads: bool,
    may_wake_threads: bool,
}

fn descriptors(process: &Remote) -> Vec<(u32, std::path::PathBuf)> {
    let entries = sysfs::entries(format!("/proc/{}/fd", process.task.0));
    entries.into_iter().filter_map(|(name, link)| Some((name.parse().ok()?, link))).collect()
}

/// Puts a descriptor that leads nowhere at each of these numbers, closing what was there. The harness's counters then
/// get higher ones, which the filter tells from the program's own.
fn occupy(process: &Remote, numbers: impl Iterator<Item = u32>) -> Result<()> {
    let mut inert = None;
    for number in numbers {
        let source = match inert {
            Some(source) => source,
            None => *inert.insert(process.require("make a descriptor", libc::SYS_eventfd2, &[0, 0])?),
        };
        process.require("replace a descriptor", libc::SYS_dup2, &[source, number.into()])?;
    }
    Ok(())
}

/// Makes the shared mappings read-only, and says whether there are any that could be made writable again.
fn protect_shared_memory(process: &Remote) -> Result<bool> {
    let shared: Vec<_> = process.mappings()?.into_iter().filter(|mapping| mapping.shared).collect();
    for mapping in shared.iter().filter(|mapping| mapping.writable) {
        let protection = libc::PROT_READ | if mapping.executable { libc::PROT_EXEC } else { 0 };
        let arguments = [mapping.range.start, mapping.range.end - mapping.range.start, protection as u64];
        process.require("protect a shared mapping", libc::SYS_mprotect, &arguments)?;
    }
    // The C library maps its table of character sets so, from a file that it has opened only to read.
    Ok(shared.iter().any(|mapping| !mapping.name.ends_with("gconv-modules.cache")))
}

impl Policy {
    /// The target may read files, start threads, and print to the streams that the user gave it.
    pub fn for_explored_inputs(process: &Remote) -> Result<Self> {
        let open: Vec<u32> = descriptors(process).into_iter().map(|(number, _)| number).collect();
        let highest_descriptor = open.iter().copied().fold(2, u32::max);
        occupy(process, (3..highest_descriptor).filter(|number| !open.contains(number)))?;
        Ok(Self {
            highest_descriptor,
            has_shared_memory: protect_shared_memory(process)?,
            may_print: [true; 2],
            may_read_files: true,
            may_start_threads: true,
            may_wake_threads: true,
        })
    }

    /// Also closes the descriptors of `template`, whose locks and sockets would otherwise outlive the program.
    /// `had_threads` says whether the program had other threads, which the template lacks.
    pub fn for_replay(template: &Remote, had_threads: bool) -> Result<Self> {
        let descriptors = descriptors(template);
        let is_null = |stream: u32| {
            descriptors.iter().any(|(number, link)| {
                *number == stream && link.read_link().is_ok_and(|file| file.as_os_str() == "/dev/null")
            })
        };
        let may_print = STANDARD_STREAMS.map(is_null);
        let highest_descriptor = descriptors.iter().map(|(number, _)| *number).fold(2, u32::max);
        occupy(template, 3..=highest_descriptor)?;
        Ok(Self {
            highest_descriptor,
            has_shared_memory: protect_shared_memory(template)?,
            may_print,
            may_read_files: false,
            may_start_threads: false,
            may_wake_threads: !had_threads,
        })
    }

    /// A system call is allowed if it passes all the tests of one rule.
    fn rules(self, home: u64) -> Vec<Vec<Test>> {
        let is = |number: i64| Test::equal(offset_of!(seccomp_data, nr), number as u32);
        let argument = |position: usize| offset_of!(seccomp_data, args) + 8 * position;
        let is_new_descriptor = Test { jump: BPF_JGE, ..Test::equal(argument(0), self.highest_descriptor + 1) };
        let has_bits = |position, bits: i32, value: i32| Test {
            mask: bits as u32,
            ..Test::equal(argument(position), value as u32)
        };

        let mut rules: Vec<Vec<Test>> = HARMLESS.iter().map(|number| vec![is(*number)]).collect();
        // perfql's own calls.
        let (instruction, after) = (offset_of!(seccomp_data, instruction_pointer), home + SYSCALL_SIZE);
        rules.push(vec![Test::equal(instruction, after as u32), Test::equal(instruction + 4, (after >> 32) as u32)]);
        // The harness reads its counters so.
        rules.push(vec![is(libc::SYS_read), is_new_descriptor]);
        rules.push(vec![is(libc::SYS_mmap), has_bits(3, libc::MAP_ANONYMOUS, libc::MAP_ANONYMOUS)]);
        for advice in
            [libc::MADV_DONTNEED, libc::MADV_FREE, libc::MADV_WILLNEED, libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE]
        {
            rules.push(vec![is(libc::SYS_madvise), has_bits(2, -1, advice)]);
        }
        // Where there is shared memory, only the harness may make anything writable, which it does for a cold `itlb`.
        rules.push(vec![
            is(libc::SYS_mprotect),
            has_bits(2, if self.has_shared_memory { libc::PROT_WRITE } else { 0 }, 0),
        ]);
        rules.push(vec![is(libc::SYS_mprotect), Test::equal(argument(3), OWN_CALL_MARK)]);
        for (stream, _) in STANDARD_STREAMS.into_iter().zip(self.may_print).filter(|(_, may_print)| *may_print) {
            let is_stream = Test::equal(argument(0), stream);
            rules.extend(
                [libc::SYS_write, libc::SYS_writev, libc::SYS_fstat, libc::SYS_newfstatat]
                    .map(|number| vec![is(number), is_stream]),
            );
            rules.push(vec![is(libc::SYS_ioctl), is_stream, has_bits(1, -1, libc::TCGETS as i32)]);
        }
        if self.may_wake_threads {
            rules.push(vec![is(libc::SYS_futex), has_bits(1, FUTEX_COMMAND as i32, libc::FUTEX_WAKE)]);
        }
        if self.may_read_files {
            let writing = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
            rules.extend(LOOKING.map(|number| vec![is(number)]));
            rules.push(vec![is(libc::SYS_open), has_bits(1, writing, libc::O_RDONLY)]);
            rules.push(vec![is(libc::SYS_openat), has_bits(2, writing, libc::O_RDONLY)]);
            rules.push(vec![is(libc::SYS_mmap), has_bits(3, libc::MAP_SHARED, 0)]);
            let on_descriptor = [libc::SYS_pread64, libc::SYS_lseek, libc::SYS_getdents64, libc::SYS_close];
            rules.extend(on_descriptor.map(|number| vec![is(number), is_new_descriptor]));
        }
        if self.may_start_threads {
            rules.extend(THREADING.map(|number| vec![is(number)]));
            rules.push(vec![is(libc::SYS_clone), has_bits(0, libc::CLONE_THREAD, libc::CLONE_THREAD)]);
        }
        rules
    }
}

/// Compares some bits of a 32-bit word of `seccomp_data` with a value.
#[derive(Clone, Copy)]
struct Test {
    offset: usize,
    mask: u32,
    jump: u32,
    value: u32,
}

impl Test {
    fn equal(offset: usize, value: u32) -> Self {
        Self { offset, mask: u32::MAX, jump: BPF_JEQ, value }
    }
}

/// A `sock_filter` that skips `if_false` instructions if its comparison fails.
fn instruction(code: u32, if_false: usize, operand: u32) -> u64 {
    u64::from(code) | (if_false as u64) << 24 | u64::from(operand) << 32
}

/// Adds code that returns `action` if all the tests pass. The crates for this cannot test the instruction pointer.
fn add_rule(program: &mut Vec<u64>, tests: &[Test], action: u32) {
    const TEST_LENGTH: usize = 3;
    let is_native = Test::equal(offset_of!(seccomp_data, arch), AUDIT_ARCH_X86_64);
    for (done, test) in tests.iter().chain([&is_native]).enumerate() {
        program.push(instruction(BPF_LD | BPF_W | BPF_ABS, 0, test.offset as u32));
        program.push(instruction(BPF_ALU | BPF_AND | BPF_K, 0, test.mask));
        program.push(instruction(BPF_JMP | test.jump | BPF_K, TEST_LENGTH * (tests.len() - done) + 1, test.value));
    }
    program.push(instruction(BPF_RET | BPF_K, 0, action));
}

pub fn confine(process: &mut Process, policy: Policy) -> Result<()> {
    let mut program = Vec::new();
    for tests in policy.rules(process.home().address.0) {
        add_rule(&mut program, &tests, libc::SECCOMP_RET_ALLOW);
    }
    if policy.may_start_threads {
        // The flags of `clone3` are in memory, where a filter cannot look. Without it, the C library uses `clone`.
        let is_clone3 = Test::equal(offset_of!(seccomp_data, nr), libc::SYS_clone3 as u32);
        add_rule(&mut program, &[is_clone3], libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    }
    program.push(instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_TRAP));

    // A `sock_fprog`, and then its instructions.
    let address = process.allocate(16 + 8 * program.len() as u64)?;
    process.write_words(address, &[&[program.len() as u64, address.0 + 16], &program[..]].concat())?;
    // Without the second flag, an older kernel slows the process's stores down, against speculation attacks.
    let flags = libc::SECCOMP_FILTER_FLAG_TSYNC | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let installed = process.system_call(libc::SYS_prctl, &[libc::PR_SET_NO_NEW_PRIVS as u64, 1]).and_then(|_| {
        process.system_call(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER.into(), flags, address.0])
    });
    if installed != Ok(0) {
        refuse!(
            "this kernel does not let perfql confine the target with seccomp, so it runs no call that it was not given. \
             Use call => 'all', or data"
        );
    }
    process.tracee.is_confined = true;
    Ok(())
}

/// How a confined process tried to reach outside itself, if that is why it ended. It completes "it ...".
pub fn violation(process: &Process) -> Option<String> {
    match process.end? {
        End::Forbidden { number: libc::SYS_tgkill, arguments } if arguments[2] == libc::SIGABRT as u64 => {
            Some("aborts, as it does if an assertion fails or an exception leaves it".into())
        }
        end @ End::Forbidden { number, arguments } => {
            let deed = match number {
                libc::SYS_futex if arguments[1] as u32 & FUTEX_COMMAND == libc::FUTEX_WAKE as u32 => {
                    "wakes another thread"
                }
                libc::SYS_futex => "waits for another thread, or for a lock that another thread holds",
                libc::SYS_clone | libc::SYS_clone3 | libc::SYS_fork | libc::SYS_vfork => "starts a thread or a process",
                libc::SYS_kill | libc::SYS_tkill | libc::SYS_tgkill | libc::SYS_rt_sigqueueinfo => "sends a signal",
                libc::SYS_socket..=libc::SYS_getsockopt => "uses a socket",
                _ => "uses a file, a socket or something else outside its process",
            };
            Some(format!("{deed} (it {end})"))
        }
        End::Exited { exit: Exit::Signal(libc::SIGSEGV), fault } => {
            let address = fault?.address?;
            let mapping = process
                .mappings()
                .ok()?
                .into_iter()
                .find(|mapping| mapping.shared && mapping.range.contains(&address))?;
            Some(format!("writes to a shared mapping ({})", mapping.name))
        }
        _ => None,
    }
}
