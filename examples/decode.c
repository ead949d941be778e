/* The program that the tutorial speeds up: a base64 decoder. -DWITH_TABLE is the fix. */
#include <stdio.h>
#include <stdlib.h>

static const char ALPHABET[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
enum { SIZE = 1 << 20, ROUNDS = 20 };

#ifdef WITH_TABLE
static signed char values[256];

__attribute__((constructor)) static void fill_values(void) {
    for (int c = 0; c < 256; c++) values[c] = -1;
    for (int value = 0; value < 64; value++) values[(unsigned char)ALPHABET[value]] = value;
}

__attribute__((noinline)) int digit_value(unsigned char c) { return values[c]; }
#else
__attribute__((noinline)) int digit_value(unsigned char c) {
    if (c >= 'A' && c <= 'Z') return c - 'A';
    if (c >= 'a' && c <= 'z') return c - 'a' + 26;
    if (c >= '0' && c <= '9') return c - '0' + 52;
    if (c == '+') return 62;
    return c == '/' ? 63 : -1;
}
#endif

/* Gives the sum of the decoded groups, in place of writing them. */
__attribute__((noinline)) unsigned long decode(const unsigned char *text, long size) {
    unsigned long sum = 0;
    for (long at = 0; at + 4 <= size; at += 4) {
        unsigned group = 0;
        for (int digit = 0; digit < 4; digit++) group = group << 6 | digit_value(text[at + digit]);
        sum += group;
    }
    return sum;
}

/* With an argument it decodes zeros, as a careless benchmark would; without, what compressed data looks like. */
int main(int argc, char **argv) {
    static unsigned char text[SIZE];
    for (long at = 0; at < SIZE; at++) text[at] = ALPHABET[argc > 1 ? 0 : rand() % 64];
    unsigned long sum = 0;
    for (int round = 0; round < ROUNDS; round++) sum += decode(text + round % 4, SIZE - 4);
    printf("%lu\n", sum);
    return 0;
}
