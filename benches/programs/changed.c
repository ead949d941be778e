/* Two functions of about 20 ns, made PERCENT percent slower: one bound by latency, one by the core's width. */
#define TEXT(x) #x
#define NUMBER(x) TEXT(x)

/* 50 cycles. */
__attribute__((noinline, aligned(64))) long latency_bound(long x) {
    __asm__ volatile(".rept 10\nimul %0, %0\n.endr\n.rept 20 + " NUMBER(PERCENT) " / 2\nadd %0, %0\n.endr" : "+r"(x));
    return x;
}

/* 152 adds in eight chains: 50 cycles on Zen 3, with the call. */
__attribute__((noinline, aligned(64))) long high_ipc(long x) {
    __asm__ volatile(".set left, 152 + 2 * " NUMBER(PERCENT) "\n.rept 30\n.irp to, rax, rcx, rdx, rsi, r8, r9, r10, r11\n"
                     ".if left\nadd %0, %%\\to\n.set left, left - 1\n.endif\n.endr\n.endr"
                     :
                     : "D"(x)
                     : "rax", "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11");
    return x;
}

int main(void) { return 0; }
