//! Random queries from a small grammar. In a pattern, `<rule>` stands for a random expansion of that rule.

pub const TABLES: [&str; 6] = [
    "CREATE TABLE z AS SELECT k::BIGINT AS k, j::BIGINT AS j, x::BIGINT AS x
     FROM (VALUES (1, 1, 10), (2, 1, 20), (2, 2, 20), (2, 2, 20), (NULL, 2, 30), (5, NULL, NULL)) v(k, j, x)",
    "CREATE TABLE a AS SELECT y::BIGINT AS y, k::BIGINT AS k, j::BIGINT AS j
     FROM (VALUES (5, 2, 2), (6, 3, 1), (20, 2, 1), (NULL, NULL, 3), (6, 3, 1)) v(y, k, j)",
    "CREATE TABLE m AS SELECT k::INT AS k, w::BIGINT AS w FROM (VALUES (1, 7), (3, 8), (4, NULL), (3, 9)) v(k, w)",
    "CREATE TABLE e AS SELECT k::BIGINT AS k, 0::BIGINT AS u FROM (VALUES (1)) v(k) WHERE k = 0",
    "CREATE TABLE n AS SELECT id::BIGINT AS id, i::BIGINT AS i, u::BIGINT UNSIGNED AS u FROM (VALUES
     (1, '9223372036854775807', '18446744071578845248'), (2, '-9223372036854775807', '18446744071578845184'),
     (3, '9007199254740993', '4198400'), (4, '-7', '0'), (5, '64', '9223372036854775808'), (6, NULL, NULL)) v(id, i, u)",
    "CREATE TABLE s AS SELECT id::BIGINT AS id, c::BIGINT AS c, name, stack, nums, st FROM (VALUES
     (1, 30, 'ns::f', ['f', 'g', 'main'], [3, 1, 2], {c: 2, t: 'x'}), (2, 10, 'é;b', ['main'], [5], {c: 3, t: 'y'}),
     (3, 20, '', [], [], {c: 1, t: NULL}), (4, NULL, NULL, NULL, NULL, NULL),
     (5, 50, 'g2', ['g', NULL, 'g', 'main'], [NULL, 4, 4, -1], {c: NULL, t: 'x'})) v(id, c, name, stack, nums, st)",
];

/// Each rule's choices. Past a certain depth, only the first `LEAVES` of them are taken.
const RULES: &[(&str, &[&str])] = &[
    // Joins
    ("join", &["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]),
    ("key", &["k", "k", "k + 1", "coalesce(k, 0)", "k % 2"]),
    ("third", &["m", "e", "(SELECT k, k * 2 AS d FROM m)", "(SELECT k FROM a WHERE y > 5) q"]),
    (
        "joined",
        &[
            "z <join> a USING (k, j)",
            "a <join> m USING (k)",
            "m <join> z USING (k)",
            "z NATURAL <join> a",
            "z <join> a USING (j, k) <join> <third> USING (k)",
            "<third> <join> (a <join> z USING (k, j)) USING (k)",
            "(z <join> m USING (k)) t <join> a USING (k, j)",
            "z <join> m USING (k) <join> (SELECT y AS v FROM a) b ON v > k + 2",
            "z <join> m USING (k) SEMI JOIN a USING (k)",
            "a <join> m USING (k) ANTI JOIN z USING (k)",
            "(SELECT 1 AS one) o, m <join> a USING (k)",
        ],
    ),
    ("filter", &["", "", "WHERE k > 2", "WHERE k IS NULL", "WHERE k IN (SELECT k FROM m)", "WHERE <key> <> 2"]),
    (
        "join query",
        &[
            "SELECT * FROM <joined> <filter>",
            "FROM <joined> <filter>",
            "SELECT <key>, count(*) FROM <joined> <filter> GROUP BY ALL",
            "SELECT k, count(k) FROM <joined> GROUP BY k HAVING max(k) > 1",
            "SELECT * EXCLUDE (k), k FROM <joined>",
            "SELECT k, count(*) OVER (PARTITION BY k) FROM <joined> <filter>",
            "SELECT k, z.k, m.k FROM z <join> m USING (k) <filter>",
            "SELECT z.*, w FROM z <join> m USING (k)",
            "WITH c AS (SELECT k, y FROM a) SELECT * FROM c <join> m USING (k) <filter>",
            "SELECT x, (SELECT count(*) FROM a <join> m USING (k) WHERE y < x) FROM z",
            "WITH RECURSIVE r AS (SELECT 1::BIGINT AS k, 0::BIGINT AS d UNION ALL \
             SELECT k + 1, d + 1 FROM r <join> m USING (k) WHERE d < 3) FROM r",
        ],
    ),
    // Set operations
    ("set", &["UNION", "UNION ALL", "INTERSECT", "EXCEPT", "INTERSECT ALL", "EXCEPT ALL"]),
    (
        "pairs",
        &[
            "SELECT k, j FROM z",
            "SELECT k, j FROM a",
            "FROM m",
            "SELECT j, j FROM a",
            "SELECT 2, 2",
            "SELECT NULL, 2",
            "SELECT k / 2, j FROM z",
            "SELECT DISTINCT k, j FROM z",
            "SELECT k, j FROM z <join> a USING (k, j)",
            "(FROM m ORDER BY ALL LIMIT 2)",
            "(<pairs> <set> <pairs>)",
            "<pairs> <set> <pairs>",
        ],
    ),
    (
        "set query",
        &[
            "<pairs> <set> <pairs>",
            "<pairs> <set> <pairs>",
            "SELECT count(*) FROM (<pairs> <set> <pairs>)",
            "FROM z <join> m USING (k) UNION ALL FROM a <join> m USING (k)",
            "FROM z UNION ALL BY NAME FROM <joined>",
            "FROM a UNION BY NAME SELECT k / 2 AS y, w FROM m",
            "SELECT i FROM n <set> SELECT u FROM n",
        ],
    ),
    // Order
    ("direction", &["", "ASC", "DESC NULLS LAST", "DESC NULLS FIRST", "NULLS FIRST"]),
    ("limit", &["", "LIMIT 1", "LIMIT 3", "LIMIT 2 OFFSET 1"]),
    (
        "ordered query",
        &[
            "<join query> ORDER BY ALL <direction> <limit>",
            "<set query> ORDER BY ALL <direction> <limit>",
            "(<pairs>) ORDER BY ALL <direction> <limit>",
            "FROM (<set query> ORDER BY ALL <direction> <limit>) ORDER BY ALL",
            "VALUES (2, 1), (1, 5), (1, NULL) ORDER BY ALL <direction> <limit>",
            "SELECT DISTINCT k FROM <joined> ORDER BY k <direction> <limit>",
            "SELECT k FROM <joined> ORDER BY -k <direction> <limit>",
            "SELECT st.c, id FROM s ORDER BY <own c> <direction>, id <limit>",
            "SELECT st.*, id FROM s ORDER BY <own c> <direction>, id <limit>",
            "SELECT st.*, id FROM s ORDER BY ALL <direction> <limit>",
            "SELECT id, <stack> FROM s ORDER BY ALL <direction> <limit>",
        ],
    ),
    ("own c", &["c", "c + 0", "s.c", "-c", "st.c"]),
    // Structs and lists
    (
        "index",
        &[
            "1",
            "2",
            "-1",
            "0",
            "5",
            "-2",
            "-7",
            "id",
            "id - 2",
            "c // 10",
            "len(stack)",
            "<position> + 1",
            "<position> - 1",
        ],
    ),
    ("position", &["array_position(stack, 'g')", "list_position(stack, 'main')", "array_length(nums)"]),
    ("bound", &["", "<index>"]),
    (
        "stack",
        &[
            "stack",
            "stack",
            "string_split(name, <separator>)",
            "(<stack>)[<bound>:<bound>]",
            "list_filter(<stack>, lambda f: f <> 'g')",
            "list_filter(<stack>, lambda f: len(f) < id)",
            "list_transform(<stack>, lambda f: f || id)",
            "list_reverse(<stack>)",
        ],
    ),
    ("separator", &["'::'", "';'", "''"]),
    (
        "numbers",
        &[
            "nums",
            "[id, c]",
            "list_transform(<numbers>, lambda v: v * 2 + id)",
            "list_transform(<stack>, lambda f: len(f))",
            "(<numbers>)[<bound>:<bound>]",
        ],
    ),
    (
        "value",
        &[
            "<stack>",
            "<numbers>",
            "(<stack>)[<index>]",
            "(<numbers>)[<index>]",
            "len(<stack>)",
            "length(<numbers>)",
            "length(name)",
            "list_contains(<stack>, 'main')",
            "st.c + c",
            "{a: c, b: st}.b.t",
            "{a: id, b: <stack>}",
            "list_transform([st, st], lambda f: f.t)",
            "if(c > 15, name, st.t)",
            "regexp_extract(name, '[a-z]+')",
            r"regexp_extract(name, '(\w+::)?([a-z])', 1)",
            r"regexp_extract(name, '(\w+::)?([a-z])', 2)",
            "regexp_matches(name, '^[a-g]')",
        ],
    ),
    (
        "unnested",
        &[
            "s, unnest(<stack>) t(f)",
            "s, unnest(<stack>) AS f",
            "s CROSS JOIN unnest(<numbers>) t(f)",
            "s LEFT JOIN unnest(<stack>) t(f) ON true",
            "s JOIN unnest(nums) t(f) ON f > id",
            "s, LATERAL (SELECT unnest(stack) AS f)",
            "s, unnest(stack) t(f), unnest(nums) u(g)",
            "s, unnest(nums) t(f) <join> m ON k = f",
            "s JOIN (SELECT k AS id FROM m) USING (id), unnest([id, c]) t(f)",
        ],
    ),
    (
        "list query",
        &[
            "SELECT id, <value> FROM s",
            "SELECT id, <value> FROM s",
            "SELECT id, <value>, <value> FROM s WHERE id <> 2",
            "SELECT id FROM s WHERE <value> IS NULL",
            "SELECT id, f FROM <unnested>",
            "SELECT f, sum(c), count(DISTINCT id) FROM <unnested> GROUP BY ALL",
            "SELECT id, f, place FROM s, unnest(<stack>) WITH ORDINALITY t(f, place)",
            "SELECT id, stack[place + 1] FROM s, unnest(stack) WITH ORDINALITY t(f, place) WHERE f = 'g'",
            "SELECT arg_max(<value>, c), arg_min(<value>, c), count_if(c > 15) FROM s",
            "SELECT st.t, arg_min(name, c) FILTER (WHERE id > 1), count_if(c > 15) FROM s GROUP BY ALL",
            "SELECT st.c, count(*) FROM s GROUP BY st.c, c HAVING c > 15",
            "SELECT v.* FROM (SELECT st AS v FROM s UNION ALL SELECT {t: name, c: id} FROM s)",
        ],
    ),
    // Precedence
    ("small", &["k", "j", "3", "7", "2", "-k", "(<sum>)"]),
    ("sum", &["<small>", "<small>", "<sum> <arithmetic> <small>", "<small> <arithmetic> <sum>"]),
    ("arithmetic", &["+", "-", "*", "%", "//"]),
    ("bits", &["<sum> <bit> <sum>", "<sum> <bit> <small>", "<bits> <bit> <sum>"]),
    ("bit", &["&", "|", "<<", ">>"]),
    ("text", &["'f' || <sum>", "<sum> || 'g'", "<text> || <sum>", "<bits> || 'b'"]),
    ("comparison", &["=", "<", ">=", "<>", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"]),
    (
        "test",
        &[
            "<sum> <comparison> <sum>",
            "<bits> <comparison> <sum>",
            "<sum> BETWEEN <sum> AND <bits>",
            "<sum> NOT IN (1, <sum>)",
            "<text> LIKE 'f' || k || '%'",
            "<text> LIKE '%2' = (k > 1)",
            "(k > 1) = j IN (1, 3)",
            "<sum> IS NULL",
            "<sum> < <sum> IS NOT TRUE",
            "NOT <test>",
            "<test> AND <test>",
            "<test> OR <test>",
        ],
    ),
    (
        "precedence query",
        &[
            "SELECT <sum> FROM z",
            "SELECT <bits> FROM z",
            "SELECT <text> FROM z",
            "SELECT <test> FROM z",
            "FROM z WHERE <test>",
        ],
    ),
    // 64 bits
    (
        "wide",
        &["i", "u", "u", "64", "1_000", "4095", "-64", "18446744071578845184", "9223372036854775807", "(<exact>)"],
    ),
    (
        "exact",
        &[
            "<wide> <arithmetic> <wide>",
            "<wide> <arithmetic> <wide>",
            "<wide> & <wide>",
            "<wide> | <wide>",
            "<wide> >> id",
            "<wide> << id",
            "-i",
        ],
    ),
    (
        "integer query",
        &[
            "SELECT id, <exact> FROM n",
            "SELECT id, <exact> FROM n WHERE id BETWEEN 3 AND 5",
            "SELECT id, <exact> FROM n WHERE id = 1",
            "SELECT id FROM n WHERE <exact> <comparison> <wide> AND id <> 4",
            "SELECT sum(<wide>), min(<wide>), max(<wide>) FROM n WHERE id <comparison> 2",
            "SELECT id, sum(<wide>) OVER (ORDER BY id) FROM n",
            "SELECT u // 64, count(*) FROM n GROUP BY ALL",
            "SELECT a.id, b.id FROM n a JOIN n b ON a.u - b.u = 64 OR a.i = b.u",
        ],
    ),
];
const KINDS: [&str; 6] =
    ["join query", "set query", "ordered query", "list query", "precedence query", "integer query"];
const MAX_DEPTH: usize = 4;
const LEAVES: usize = 2;

pub struct Query {
    pub sql: String,
    /// Whether the order of its rows is part of its answer.
    pub is_ordered: bool,
}

pub struct Generator(fastrand::Rng);

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn query(&mut self) -> Query {
        let kind = KINDS[self.0.usize(..KINDS.len())];
        Query { sql: self.expand(&format!("<{kind}>"), 0), is_ordered: kind == "ordered query" }
    }

    fn expand(&mut self, pattern: &str, depth: usize) -> String {
        let (mut text, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('<') {
            text += before;
            let named = after.split_once('>').and_then(|(name, later)| {
                RULES.iter().find(|(rule, _)| *rule == name).map(|(_, choices)| (*choices, later))
            });
            let Some((choices, later)) = named else {
                text.push('<');
                rest = after;
                continue;
            };
            let is_flat = choices.iter().all(|choice| !choice.contains('>') || !choice.contains('<'));
            let count = if depth < MAX_DEPTH || is_flat { choices.len() } else { LEAVES };
            let choice = choices[self.0.usize(..count)];
            text += &self.expand(choice, depth + 1);
            rest = later;
        }
        text + rest
    }
}
