-- Why some calls of a function are slow: how long its calls take, and what the slowest spend their extra time on.
-- $function  the function whose calls are timed
-- $command = ''  what to run
-- $stdin = ''  a file for the command's standard input
-- $pid = ''  or a running process
-- $duration = ''  when to stop; for a pid, 5s
-- $slower_than_ms = 0  which calls are slow; by default those past a clear gap in the slowest 5%, or else the slowest 1%
-- $call_graph = dwarf  fp costs a busy server less, and needs frame pointers
-- $frequency = 2000  samples a second of running time
-- $rows = 20  how many calls and causes to show

-- A row for each call, and for each state and stack inside it. A recursive call is a part of the outermost one.
CREATE OR REPLACE TABLE inside_calls AS
SELECT during.outermost_id AS call_id, tid, event = 'calls' AS is_call, state, stack, sum(period) AS period,
    max(during.start) AS start, max(during.duration_time) AS duration_time,
    -- The kernel's frames come first, and are in the upper half of the addresses.
    max(len(list_filter(frames, frame -> frame.address >= 0x8000000000000000))) AS kernel_frames
FROM sampling(nullif($command::text, ''), pid => nullif($pid::text, '')::BIGINT,
    duration => coalesce(nullif($duration::text, ''), CASE WHEN $pid::text <> '' THEN '5s' END), stdin => nullif($stdin::text, ''),
    events => ['wall-clock', 'calls'], during => $function, call_graph => $call_graph, frequency => $frequency)
WHERE during.call_id = during.outermost_id OR (during.call_id IS NOT NULL AND event <> 'calls') GROUP BY 1, 2, 3, 4, 5;

CREATE OR REPLACE TABLE calls AS
WITH ranked AS (
    SELECT call_id, tid, start, duration_time, row_number() OVER slowest_first AS place, count(*) OVER () AS calls,
        duration_time >= 2 * lead(duration_time) OVER slowest_first AS is_before_gap
    FROM inside_calls WHERE is_call AND duration_time IS NOT NULL
    WINDOW slowest_first AS (ORDER BY duration_time DESC, call_id)
), cut AS (
    SELECT coalesce(max(place) FILTER (WHERE is_before_gap AND place BETWEEN calls / 400 AND ceil(calls / 20)),
        ceil(max(calls) / 100)) AS last_slow
    FROM ranked
)
SELECT call_id, tid, start, duration_time,
    CASE WHEN $slower_than_ms > 0 THEN duration_time > $slower_than_ms * 1e6 ELSE place <= last_slow END AS is_slow
FROM ranked, cut;

-- The calls, in milliseconds.
SELECT if(is_slow, 'slow', 'typical') AS kind, count(*) AS calls, round(min(duration_time) / 1e6, 4) AS min_ms,
    round(p50(duration_time) / 1e6, 4) AS median_ms, round(avg(duration_time) / 1e6, 4) AS mean_ms,
    round(max(duration_time) / 1e6, 4) AS max_ms
FROM calls GROUP BY 1 ORDER BY 1 DESC;

-- Their distribution. Each row reaches twice as far as the one before.
SELECT up_to_ns / 1e3 AS up_to_us, calls, repeat('█', ceil(40 * calls / max(calls) OVER ())::BIGINT) AS share
FROM (SELECT 1000 * power(2.0, ceil(log2(greatest(duration_time, 1) / 1000))) AS up_to_ns, count(*) AS calls FROM calls GROUP BY 1)
ORDER BY up_to_ns;

-- The slowest. Calls are numbered from 1, in the order of their starts on each thread.
SELECT call_id, tid, round((start - first_start) / 1e6, 3) AS start_ms, round(duration_time / 1e6, 4) AS duration_ms
FROM (SELECT *, min(start) OVER () AS first_start FROM calls) WHERE is_slow ORDER BY duration_time DESC LIMIT $rows;

-- For each state and stack: what a slow call spends there on average, and a typical one.
CREATE OR REPLACE TABLE per_call AS
SELECT state, stack, max(kernel_frames) AS kernel_frames, sum(if(is_slow, period / calls, 0)) AS slow,
    sum(if(is_slow, 0, period / calls)) AS typical
FROM inside_calls JOIN (SELECT call_id, is_slow, count(*) OVER (PARTITION BY is_slow) AS calls FROM calls) USING (call_id)
WHERE state IS NOT NULL GROUP BY state, stack;

CREATE OR REPLACE TABLE has_samples AS
SELECT assert(count(*) > 0, 'no slow call has a sample or a wait that the typical ones lack. Run for longer, raise ' ||
    'frequency, or choose longer calls with slower_than_ms')
FROM per_call WHERE slow > typical;

-- Where a slow call spends more than a typical one. Each stack starts with the code that ran, or the call that waited.
SELECT state, round((slow - typical) / 1e6, 4) AS extra_ms, round(100 * (slow - typical) / all_extra, 1) AS percent,
    round(slow / 1e6, 4) AS slow_ms, round(typical / 1e6, 4) AS typical_ms, stack
FROM (
    SELECT *, sum(greatest(slow - typical, 0)) OVER () AS all_extra
    FROM (
        SELECT state, nullif(array_to_string(stack[kernel_frames + 1:kernel_frames + 8], ' < ', '?'), '') AS stack,
            sum(slow) AS slow, sum(typical) AS typical
        FROM per_call GROUP BY 1, 2
    )
) WHERE slow > typical ORDER BY slow - typical DESC LIMIT $rows;

.plot flame SELECT 'wall-clock' AS event, list_concat(stack, [state]) AS stack, slow - typical AS period FROM per_call WHERE slow > typical
