//! The code in a traced process through which perfql makes system calls on its behalf.

use iced_x86::code_asm::*;
use perfql_base::{Result, failure};
use perfql_binary::RuntimeAddress;
use perfql_binary::patch::RED_ZONE;
use perfql_linux::Errno;
use perfql_linux::tracee::Task;

use crate::Remote;
use crate::emitter::{Emitter, emit};

/// For a process that dies with perfql: a `syscall`, and then an `int3` for functions to return to.
const OWN_PAGE_CODE: [u8; 3] = [0x0f, 0x05, 0xcc];
const SYSCALL_SIZE: usize = 2;
/// So many zeros at the end of a mapping of code are padding, and have room for a home.
const PADDING_BYTES: usize = 128;

/// Threads and forks have it at the same address.
#[derive(Clone, Copy)]
pub struct Home {
    /// Of a `syscall` instruction.
    pub address: RuntimeAddress,
    /// Whether the code after that takes the thread back to where it was, should perfql die meanwhile.
    leads_back: bool,
}

impl Home {
    /// Gives a program that has not run yet a page for it.
    pub(crate) fn on_own_page(task: Task) -> Result<Self> {
        // The first system call borrows the bytes of the program's next instruction.
        let next = task.registers().map_err(|errno| failure!("cannot control the program: {errno}"))?.rip;
        let borrowed = RuntimeAddress(next);
        let remote = Remote::of(task, Self { address: borrowed, leads_back: false })?;
        let original = remote.read(borrowed, SYSCALL_SIZE)?;
        remote.write(borrowed, &OWN_PAGE_CODE[..SYSCALL_SIZE])?;
        let address = remote.map_code(None, &OWN_PAGE_CODE)?;
        remote.write(borrowed, &original)?;
        Ok(Self { address, leads_back: false })
    }

    /// Finds a place for it in a process that must outlive perfql. Nothing changes until [`Self::move_in`].
    pub fn in_padding(task: Task) -> Result<Self> {
        let at = |address: u64| Self { address: RuntimeAddress(address), leads_back: true };
        let remote = Remote::of(task, at(0))?;
        // The vDSO comes last, and nearly always has room.
        let mappings = remote.mappings()?.into_iter().rev();
        let code = mappings.filter(|own| own.executable && !own.shared && (own.inode != 0 || own.name == "[vdso]"));
        code.map(|mapping| at(mapping.range.end - PADDING_BYTES as u64))
            .find(|home| remote.read_some(home.address, PADDING_BYTES) == [0; PADDING_BYTES])
            .ok_or_else(|| failure!("the process has no spare room in its code"))
    }

    pub fn move_in(self, remote: &Remote) -> Result<()> {
        const MASK_BYTES: i32 = 8;
        let mut code = Emitter::at(self.address)?;
        emit!(code;
            syscall();
            mov(eax, libc::SYS_rt_sigprocmask as i32);
            mov(edi, libc::SIG_SETMASK);
            mov(rsi, rsp);
            mov(edx, 0);
            mov(r10d, MASK_BYTES);
            syscall();
            pop(rax);
        );
        [rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11].into_iter().try_for_each(|register| code.pop(register))?;
        code.ret_1(i32::from(RED_ZONE))?;
        remote.write(self.address, &code.finish()?.1)
    }

    pub fn move_out(self, remote: &Remote) -> Result<()> {
        remote.write(self.address, &[0; PADDING_BYTES])
    }

    /// An `int3`, in a home on its own page.
    pub(crate) fn trap(self) -> RuntimeAddress {
        self.address + SYSCALL_SIZE as u64
    }

    pub(crate) fn system_call(self, remote: &Remote, number: i64, arguments: &[u64]) -> Result<u64, Errno> {
        let task = remote.task;
        if !self.leads_back {
            return task.system_call(self.address.0, number, arguments);
        }
        // What the code of `move_in` takes from the stack.
        let (own, blocked) = (task.rewind_system_call()?, task.blocked_signals()?);
        let way_back =
            [blocked, own.rax, own.rcx, own.rdx, own.rsi, own.rdi, own.r8, own.r9, own.r10, own.r11, own.rip];
        let stack = own.rsp - u64::from(RED_ZONE) - size_of_val(&way_back) as u64;
        remote.write_words(RuntimeAddress(stack), &way_back).map_err(|_| Errno::EFAULT)?;
        task.system_call_on(stack, self.address.0, number, arguments)
    }
}
