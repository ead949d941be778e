-- What a command or a process allocates: counts, bytes, the peak and leaks, by the function that called the allocator.
-- $command = ''  what to run
-- $stdin = ''  a file for the command's standard input
-- $pid = ''  or a running process
-- $duration = ''  when to stop; for a pid, 5s
-- $prefixes = je_,_rjem_,mi_,tc_  what an allocator's names may have before malloc, free and the rest
-- $rows = 20  how many callers to show

-- The outermost calls of the allocator. Each may free a block, and may then allocate one.
CREATE OR REPLACE TABLE allocator_calls AS
SELECT pid, call_id, start, finish, caller.symbol AS caller,
    nullif(CASE
        WHEN name LIKE '%posix_memalign' THEN stored
        WHEN NOT regexp_like(name, '(free|free_size|dallocx)$') THEN result
    END, 0) AS block,
    CASE
        WHEN name LIKE '%posix_memalign' THEN data.arg2
        -- The size of a failed call may be too large to multiply.
        WHEN result = 0 THEN 0
        WHEN name LIKE '%reallocarray' THEN data.arg1 * data.arg2
        WHEN regexp_like(name, 'calloc(_aligned)?$') THEN data.arg0 * data.arg1
        WHEN regexp_like(name, '(realloc(_aligned)?|rallocx|memalign|aligned_alloc)$') THEN data.arg1
        ELSE data.arg0
    END AS bytes,
    nullif(CASE
        WHEN regexp_like(name, '(free|free_size|dallocx)$') THEN data.arg0
        -- A realloc that fails keeps its block, and one to no bytes frees it.
        WHEN regexp_like(name, '(realloc(array|_aligned)?|rallocx)$') AND (result <> 0 OR data.arg1 = 0) THEN data.arg0
        WHEN name LIKE '%reallocarray' AND data.arg2 = 0 THEN data.arg0
    END, 0) AS freed
FROM profile(nullif($command::text, ''), pid => nullif($pid::text, '')::BIGINT,
    duration => coalesce(nullif($duration::text, ''), CASE WHEN $pid::text <> '' THEN '5s' END), stdin => nullif($stdin::text, ''),
    -- The names at the end are those of C++'s operator new.
    functions => '*:{{,' || $prefixes || '}{malloc,calloc,realloc,reallocarray,free,free_size,memalign,aligned_alloc,posix_memalign,'
        || 'valloc,pvalloc,mallocx,rallocx,dallocx,sdallocx,zalloc,{m,c,z,re}alloc_aligned},_Zn{w,a}m{,St11align_val_t}{,RKSt9nothrow_t}}',
    events => 'duration_time', arguments => true)
WHERE depth = 0;

-- Each block lives until the next thing that happens at its address.
CREATE OR REPLACE TABLE blocks AS
SELECT pid, caller, bytes, time AS born, died
FROM (
    SELECT *, lead(time) OVER (PARTITION BY pid, block ORDER BY time, call_id, bytes NULLS FIRST) AS died
    FROM (
        SELECT pid, call_id, finish AS time, block, bytes, caller FROM allocator_calls WHERE block IS NOT NULL
        UNION ALL
        SELECT pid, call_id, start, freed, NULL, NULL FROM allocator_calls WHERE freed IS NOT NULL
    )
) WHERE bytes IS NOT NULL;

-- The moment at which each process held the most.
CREATE OR REPLACE TABLE peaks AS
SELECT pid, max(held) AS peak_bytes, first_value(time ORDER BY held DESC, time) AS peak_time
FROM (
    SELECT pid, time, sum(change) OVER (PARTITION BY pid ORDER BY time) AS held
    FROM (SELECT pid, born AS time, bytes AS change FROM blocks UNION ALL SELECT pid, died, -bytes FROM blocks WHERE died IS NOT NULL)
) GROUP BY pid;

-- Each process. Bytes are those asked for. A leak is a block that was not freed by the end, whether or not it is still in use.
SELECT pid, count(*) AS allocations, sum(bytes) AS bytes, max(peak_bytes) AS peak_bytes,
    count(*) - count(died) AS leaks, sum(if(died IS NULL, bytes, 0)) AS leaked_bytes
FROM blocks JOIN peaks USING (pid) GROUP BY pid ORDER BY min(born);

CREATE OR REPLACE TABLE by_caller AS
SELECT caller, count(*) AS allocations, sum(bytes) AS bytes,
    sum(if(born <= peak_time AND (died IS NULL OR died > peak_time), bytes, 0)) AS bytes_at_peak,
    count(*) - count(died) AS leaks, sum(if(died IS NULL, bytes, 0)) AS leaked_bytes
FROM blocks JOIN peaks USING (pid) GROUP BY caller;

-- The callers that allocate most often.
FROM by_caller ORDER BY allocations DESC, caller LIMIT $rows;

-- Those that held the most at the peak.
SELECT caller, bytes_at_peak FROM by_caller WHERE bytes_at_peak > 0 ORDER BY bytes_at_peak DESC, caller LIMIT $rows;

-- Those that leak the most.
SELECT caller, leaks, leaked_bytes FROM by_caller WHERE leaks > 0 ORDER BY leaked_bytes DESC, caller LIMIT $rows;
