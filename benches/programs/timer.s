# `timed NAME, NUMBER` defines NAME_timed, which goes on to NAME, or to NAME_armed if timer.c has armed that number.
# That calls NAME between two fenced readings of the clock. It keeps every register and the stack as they are, and a
# recursive call is not timed again.
.macro save_registers
    mov %rax, timer_saved(%rip)
    mov %rcx, timer_saved+8(%rip)
    mov %rdx, timer_saved+16(%rip)
.endm

.macro restore_registers
    mov timer_saved(%rip), %rax
    mov timer_saved+8(%rip), %rcx
    mov timer_saved+16(%rip), %rdx
.endm

.macro timed name, number
    .text
    .p2align 6
    .globl \name\()_timed
    .type \name\()_timed, @function
\name\()_timed:
    cmpb $0, timer_is_armed+\number(%rip)
    jne \name\()_armed
    jmp \name
    .size \name\()_timed, . - \name\()_timed

    .p2align 4
    .type \name\()_armed, @function
\name\()_armed:
    movb $0, timer_is_armed+\number(%rip)
    popq timer_return(%rip)
    save_registers
    rdtscp
    mov %eax, timer_started(%rip)
    mov %edx, timer_started+4(%rip)
    restore_registers
    lfence
    call \name
    save_registers
    rdtscp
    lfence
    shl $32, %rdx
    or %rdx, %rax
    sub timer_started(%rip), %rax
    add %rax, timer_ticks(%rip)
    incq timer_calls(%rip)
    restore_registers
    movb $1, timer_is_armed+\number(%rip)
    pushq timer_return(%rip)
    ret
    .size \name\()_armed, . - \name\()_armed
.endm

timed idle, 15
.section .note.GNU-stack, "", @progbits
