/* The program that the README and the docs measure. */
#include <stdio.h>
#include <stdlib.h>

#include "../lib/perf/perf.h"

__attribute__((noinline)) const char *fizz_buzz(int n) {
    if (n % 15 == 0) return "FizzBuzz";
    if (n % 3 == 0) return "Fizz";
    if (n % 5 == 0) return "Buzz";
    return NULL;
}

/* FNV-1a. */
__attribute__((noinline)) unsigned long hash(const char *text) {
    unsigned long state = 0xcbf29ce484222325;
    PERF_LABEL(mix_begin);
    while (*text) state = (state ^ (unsigned char)*text++) * 0x100000001b3;
    PERF_LABEL(mix_end);
    return state;
}

int main(int argc, char **argv) {
    int last = argc > 1 ? atoi(argv[1]) : 1000000;
    unsigned long sum = 0;
    for (int n = 1; n <= last; n++) {
        const char *word = fizz_buzz(n);
        sum += word ? hash(word) : (unsigned long)n;
    }
    printf("%lu\n", sum);
    return 0;
}
