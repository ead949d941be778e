/* The timer that real_calls.rs sets beside perfql. It times the one wrapper that TIMED numbers, and prints its mean. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <x86intrin.h>

enum { WRAPPERS = 16, IDLE = WRAPPERS - 1, ROUNDS = 200, CALLS_IN_ROUND = 200 };

/* What the wrappers use. */
char timer_is_armed[WRAPPERS];
uint64_t timer_ticks, timer_calls, timer_started, timer_return, timer_saved[3];

/* Ten multiplies, which outlast the call and the return, inside a wrapper; and a long chain, for the rate of one. */
long idle_timed(long);
__attribute__((noipa)) long idle(long x) { __asm__ volatile(".rept 10\nimul %0, %0\n.endr" : "+r"(x)); return x; }

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static double first_nanoseconds, first_ticks;

__attribute__((constructor)) static void start(void) {
    first_nanoseconds = nanoseconds(), first_ticks = __rdtsc();
    if (getenv("TIMED")) timer_is_armed[atoi(getenv("TIMED"))] = 1;
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values) {
    qsort(values, ROUNDS, sizeof *values, compare);
    return values[ROUNDS / 2];
}

/* Prints the calls, their mean time, and the time that the wrapper adds to each, in nanoseconds. */
__attribute__((destructor)) static void finish(void) {
    double calls = timer_calls, ticks = timer_ticks, inside[ROUNDS], whole[ROUNDS];
    timer_is_armed[IDLE] = 1;
    for (int round = 0; round < ROUNDS; round++) {
        long x = 3;
        timer_ticks = 0;
        uint64_t before = __rdtsc();
        for (int call = 0; call < CALLS_IN_ROUND; call++) x = idle_timed(x);
        uint64_t between = __rdtsc();
        for (int call = 0; call < CALLS_IN_ROUND; call++) __asm__ volatile(".rept 10\nimul %0, %0\n.endr" : "+r"(x));
        _mm_lfence();
        double multiplies = __rdtsc() - between;
        inside[round] = (timer_ticks - multiplies) / CALLS_IN_ROUND;
        whole[round] = (between - before - multiplies) / CALLS_IN_ROUND;
    }
    double per_tick = (nanoseconds() - first_nanoseconds) / (__rdtsc() - first_ticks);
    FILE *file = fopen("timed", "w");
    fprintf(file, "%.0f %f %f\n", calls, (ticks / calls - median(inside)) * per_tick, median(whole) * per_tick);
    fclose(file);
}
