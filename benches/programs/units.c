/* Equal units of work with zstd or SQLite, on THREADS threads. Usage: PROGRAM UNITS SIZE CHECKSUM_BYTES.
   Each unit ends with a checksum, which does EXTRA percent more work than it is asked for. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { TEXT_BYTES = 4 << 20 };
static unsigned char text[TEXT_BYTES];
static long units, size, checksum_bytes;

#ifdef SQLITE
#include "vendor/libsqlite3-sys/sqlite3/sqlite3.h"

static void unit(void **state) {
    sqlite3 *db;
    char *statements = sqlite3_mprintf(
        "PRAGMA temp_store = memory; CREATE TABLE t(a INTEGER PRIMARY KEY, b, c); CREATE INDEX i ON t(b);"
        "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n WHERE x < %ld)"
        "INSERT INTO t SELECT x, x * x %% 9973, 'row ' || (x * 7919 %% 503) FROM n;"
        "SELECT c, sum(a) FROM t GROUP BY c ORDER BY 2; SELECT count(*) FROM t JOIN t AS u ON u.b = t.a", size / 100);
    if (sqlite3_open(":memory:", &db) || sqlite3_exec(db, statements, 0, 0, 0)) exit(1);
    sqlite3_close(db);
    sqlite3_free(statements);
}
#else
#include "vendor/zstd-sys/zstd/lib/zstd.h"

static void unit(void **state) {
    if (!state[0]) state[0] = ZSTD_createCCtx(), state[1] = malloc(ZSTD_compressBound(size));
    if (ZSTD_isError(ZSTD_compressCCtx(state[0], state[1], ZSTD_compressBound(size), text, size, 5))) exit(1);
}
#endif

__attribute__((noipa)) unsigned checksum(long bytes) {
    unsigned sum = 0;
    for (long at = 0; at < bytes * (100 + EXTRA) / 100; at++) sum = sum * 31 + text[(at ^ sum) & 4095];
    return sum;
}

static void *work(void *unused) {
    void *state[2] = {0};
    for (long done = 0; done < units; done++) unit(state), checksum(checksum_bytes);
    return unused;
}

int main(int count, char **words) {
    units = atol(words[1]), size = atol(words[2]), checksum_bytes = atol(words[3]);
    if (size > TEXT_BYTES || !fread(text, 1, size, fopen("text", "r"))) return 1;
    pthread_t other;
    if (THREADS == 2) pthread_create(&other, 0, work, 0);
    work(0);
    return THREADS == 2 && pthread_join(other, 0);
}
