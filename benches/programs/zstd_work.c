/* Compresses and decompresses a file at several levels. The library's sources are included in front of this. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    enum { SIZE = 3 << 20 };
    char *plain = malloc(SIZE), *packed = malloc(ZSTD_compressBound(SIZE)), *unpacked = malloc(SIZE);
    size_t size = fread(plain, 1, SIZE, fopen(argv[1], "r"));
    for (int level = 1; level <= 7; level += 2) {
        size_t packed_size = ZSTD_compress(packed, ZSTD_compressBound(SIZE), plain, size, level);
        for (int round = 0; round < 2; round++)
            if (ZSTD_decompress(unpacked, SIZE, packed, packed_size) != size) return 1;
    }
    return 0;
}
