/* Every PERIOD calls, one takes as long as five times that many others. It prints the mean cycles of a plain loop. */
#include <stdio.h>
#include <x86intrin.h>

#define MULTIPLY(x) __asm__ volatile(".rept 20\nimul %0, %0\n.endr" : "+r"(x))
enum { CALLS = 500000, CYCLES_OF_MULTIPLY = 60, ROUNDS = 5 };
static long state = 3, since_slow;

__attribute__((noipa)) long rare(void) {
    long x = state;
    MULTIPLY(x);
    if (++since_slow == PERIOD) {
        since_slow = 0;
        for (long step = 0; step < 5 * PERIOD; step++) MULTIPLY(x);
    }
    return state = x;
}

int main(void) {
    double in_calls = 0, in_multiplies = 0;
    for (int round = 0; round < ROUNDS; round++) {
        unsigned long start = __rdtsc();
        for (int call = 0; call < CALLS; call++) rare();
        unsigned long middle = __rdtsc();
        long x = 3;
        for (int step = 0; step < CALLS; step++) MULTIPLY(x);
        in_calls += middle - start, in_multiplies += __rdtsc() - middle;
    }
    printf("%f\n", in_calls / in_multiplies * CYCLES_OF_MULTIPLY);
}
