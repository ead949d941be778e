-- Where a program's time goes.
-- $data = perf.data  a recording
-- $wall_clock = false  true reads the waits of a recording that has switch records
-- $rows = 10  how many functions, lines and waits to show
-- live: events=wall-clock call_graph=auto

-- Only wall-clock samples have a state. The empty row supplies that column for the others.
CREATE OR REPLACE VIEW sampled AS
SELECT recording, event, state, time, period, merged, pid, tid, comm, file, dso, build_id, address, symbol, source_file, line, frames
FROM (FROM samples($data, wall_clock => $wall_clock) UNION ALL BY NAME SELECT NULL::text AS state WHERE false);

-- What was measured, and where. The elapsed time is from the first sample to the last, or the longest life of a thread.
-- plot: none
SELECT command_line AS command, elapsed_ns, processes, threads, host, cpu_model, kernel, now()::date AS reported
FROM (SELECT DISTINCT recording, command_line, host, cpu_model, kernel FROM recording($data)) AS origins
LEFT JOIN (
    SELECT recording, greatest(max(last) - min(first), max(life)) AS elapsed_ns,
        nullif(count(DISTINCT pid), 0) AS processes, nullif(count(DISTINCT tid), 0) AS threads
    FROM (
        SELECT recording, event, pid, tid, min(time) AS first, max(time + if(state IN ('blocked', 'preempted'), period, 0)) AS last,
            sum(period) FILTER (WHERE state IS NOT NULL) AS life
        FROM sampled GROUP BY recording, event, pid, tid
    ) GROUP BY recording
) AS extents ON origins.recording IS NOT DISTINCT FROM extents.recording
ORDER BY origins.recording;

.browse sampled

-- The time of all threads together. Blocked is asleep, or waiting for a lock or for I/O. Preempted is waiting for a CPU.
-- plot: none
SELECT event, state, sum(period) AS cost, round(100 * sum(period) / sum(sum(period)) OVER (PARTITION BY event), 2) AS percent,
    sum(merged) AS samples
FROM sampled GROUP BY event, state ORDER BY event, cost DESC;

-- Where an event has states, a row without one is time whose records were lost.
CREATE OR REPLACE VIEW on_cpu AS
FROM sampled WHERE state = 'running' OR event NOT IN (SELECT DISTINCT event FROM sampled WHERE state IS NOT NULL);

-- Hot functions: self is spent in the function itself, and total includes its callees.
-- omit: on a page
SELECT self, total, symbol, dso, event
FROM functions(on_cpu)
QUALIFY row_number() OVER (PARTITION BY event ORDER BY self DESC, total DESC) <= $rows AND self > 0
ORDER BY event, self DESC, total DESC;

-- Hot lines, where there is debug information.
-- plot: none
-- omit: if empty
SELECT cost, round(100 * cost / everything, 2) AS percent, regexp_replace(source_file, '.*/', '') || ':' || line AS location,
    symbol, event
FROM (
    SELECT event, symbol, source_file, line, sum(period) AS cost, sum(sum(period)) OVER (PARTITION BY event) AS everything
    FROM on_cpu GROUP BY event, symbol, source_file, line
)
WHERE line IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY event ORDER BY cost DESC, source_file, line) <= $rows
ORDER BY event, cost DESC, source_file, line;

-- Waits, with the threads of one name together. Each stack starts with the call that waited.
-- plot: none
-- omit: if empty
SELECT sum(period) AS waited_ns, count(*) AS waits, comm AS thread,
    -- The kernel's frames are in the upper half of the addresses. A name loses its parameters and Rust's generics.
    nullif(array_to_string(list_transform(
        list_filter(frames, frame -> frame.address < 0x8000000000000000 AND NOT frame.inlined),
        frame -> regexp_replace(frame.symbol, '([\w>])(\(|::<).*', '\1')
    )[1:5], ' < ', '?'), '') AS calls
FROM sampled WHERE state = 'blocked' GROUP BY event, thread, calls ORDER BY waited_ns DESC LIMIT $rows;
