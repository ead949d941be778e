/* Fills, indexes, joins and sorts a table in memory. The library's source is included in front of this. */
int main(void) {
    sqlite3 *db;
    sqlite3_open(":memory:", &db);
    return sqlite3_exec(db,
        "PRAGMA temp_store = memory; CREATE TABLE t(a INTEGER PRIMARY KEY, b, c); CREATE INDEX i ON t(b);"
        "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n WHERE x < 60000)"
        "INSERT INTO t SELECT x, x * x % 99991, 'row ' || (x * 7919 % 5003) FROM n;"
        "SELECT c, sum(a) FROM t GROUP BY c ORDER BY 2; SELECT count(*) FROM t JOIN t AS u ON u.b = t.a", 0, 0, 0);
}
