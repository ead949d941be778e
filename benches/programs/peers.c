/* Plain C loops that measure what benchmark measures, by other means. `peers WHAT [SIZE]` prints cycles. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <x86intrin.h>

#define TARGET __attribute__((noinline, aligned(64)))
#define MULTIPLY(x, n) __asm__ volatile(".rept " #n "\nimul %0, %0\n.endr" : "+r"(x))
#define CHAIN(n) TARGET long chain##n(long x) { MULTIPLY(x, n); return x; }
CHAIN(15) CHAIN(17) CHAIN(30) CHAIN(60)

TARGET void empty(void) { __asm__ volatile(""); }
TARGET void *load(void **pointer) { return *pointer; }

TARGET long branchy(long taken) {
    if (taken) {
        __asm__ volatile("nop");
        return 3;
    }
    return 5;
}

#ifndef NO_MAIN
#include "perf/perf.h"

#define REGION(name, before) TARGET long name(long x) { before; PERF_LABEL(name##_begin); MULTIPLY(x, 40); PERF_LABEL(name##_end); return x; }
REGION(after_nothing, )
REGION(after_chain, MULTIPLY(x, 100))
REGION(after_miss, static long far; _mm_clflush(&far); _mm_mfence(); x += *(volatile long *)&far)

static double now(void) {
    _mm_lfence();
    double ticks = __rdtsc();
    _mm_lfence();
    return ticks;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static long (*callee)(long);
static void calls(long count) {
#define CALLS(function) if (callee == function) for (long i = 0; i < count; i++) { long x = function(i); __asm__ volatile("" : : "r"(x)); }
    CALLS(chain17) CALLS(chain30)
}

static void **position;
static void chase(long count) {
    void **p = position;
    while (count--) p = *p;
    position = p;
}

enum { OUTCOMES = 1 << 20 };
static long outcomes[OUTCOMES], next_outcome;
static void branches(long count) {
    for (long *outcome = outcomes + next_outcome, *end = outcome + count; outcome < end; outcome++) {
        long x = branchy(*outcome);
        __asm__ volatile("" : : "r"(x));
    }
    next_outcome = (next_outcome + count) % OUTCOMES;
}

static void (*before_round)(void);

/* Cycles for one step of `work`: a low quantile of many timings, each against a multiply chain beside it. */
static double cycles(void (*work)(long), long count, double quantile) {
    enum { ROUNDS = 4000 };
    static double each[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        if (before_round) before_round();
        long x = 3;
        double start = now();
        for (int i = 0; i < 100; i++) MULTIPLY(x, 40);
        double middle = now();
        work(count);
        each[round] = (now() - middle) / count / ((middle - start) / 12000);
    }
    qsort(each, ROUNDS, sizeof *each, ascending);
    return each[(int)(quantile * ROUNDS)];
}

/* A random cycle through `size` bytes, one pointer in each `stride`. It spans few enough pages for the TLB. */
static void make_cycle(long size, long stride) {
    long count = size / stride, *order = malloc(count * sizeof *order);
    char *memory = aligned_alloc(4096, size);
    for (long i = 0; i < count; i++) {
        long j = random() % (i + 1);
        order[i] = order[j];
        order[j] = i;
    }
    for (long i = 0; i < count; i++) *(void **)(memory + stride * order[i]) = memory + stride * order[(i + 1) % count];
    position = (void **)memory;
}

enum { COLD_LINES = 128 };
static void flush_cycle(void) {
    static void **lines[COLD_LINES];
    for (int i = 0; i < COLD_LINES && !lines[i]; i++) lines[i] = position = *position;
    for (int i = 0; i < COLD_LINES; i++) _mm_clflush(lines[i]);
    _mm_mfence();
}

int main(int argc, char **argv) {
    long size = argc > 2 ? atol(argv[2]) : 0;
    if (strcmp(argv[1], "calls") == 0) {
        callee = size == 17 ? chain17 : chain30;
        printf("%f\n", cycles(calls, 1024, 0.05));
    } else if (strcmp(argv[1], "chase") == 0) {
        make_cycle(size, 64);
        printf("%f\n", cycles(chase, 4096, 0.25));
    } else if (strcmp(argv[1], "flushed-chase") == 0) {
        make_cycle(COLD_LINES * 4160, 4160);
        before_round = flush_cycle;
        printf("%f\n", cycles(chase, COLD_LINES, 0.25));
    } else {
        for (long i = 0; i < OUTCOMES; i++) outcomes[i] = size ? random() & 1 : i & 1;
        printf("%f\n", cycles(branches, 2048, 0.05));
    }
}
#endif
