-- Where the threads of a command or a process wait: blocked and preempted time by thread and stack, and its flame graph.
-- $command = ''  what to run
-- $stdin = ''  a file for the command's standard input
-- $pid = ''  or a running process, or several with commas; their children are observed too
-- $duration = ''  when to stop; for a pid, 5s
-- $call_graph = dwarf  fp costs a busy server less, and needs frame pointers
-- $rows = 20  how many threads and waits to show

CREATE OR REPLACE TABLE lives AS
SELECT pid, tid, state, stack, arg_max(comm, time) AS comm, max(time) AS last, count(*) AS times, sum(period) AS period,
    -- The kernel's frames come first, and are in the upper half of the addresses.
    max(len(list_filter(frames, frame -> frame.address >= 0x8000000000000000))) AS kernel_frames
FROM sampling(nullif($command::text, ''), pid => string_split(nullif($pid::text, ''), ',')::BIGINT[], children => true,
    duration => coalesce(nullif($duration::text, ''), CASE WHEN $pid::text <> '' THEN '5s' END), stdin => nullif($stdin::text, ''),
    events => 'wall-clock', call_graph => $call_graph)
GROUP BY pid, tid, state, stack;

-- Each thread's life, in milliseconds. Blocked is asleep, or waiting for a lock or for I/O, and then for a CPU: on a busy
-- machine, that last part may be most of it. Preempted is having lost the CPU while it had work to do.
SELECT pid, tid, arg_max(comm, last) AS thread, round(sum(period) / 1e6, 1) AS life_ms,
    round(sum(if(state = 'running', period, 0)) / 1e6, 1) AS running_ms,
    round(sum(if(state = 'blocked', period, 0)) / 1e6, 1) AS blocked_ms,
    round(sum(if(state = 'preempted', period, 0)) / 1e6, 1) AS preempted_ms
FROM lives GROUP BY pid, tid ORDER BY life_ms DESC, tid LIMIT $rows;

-- The longest waits in all, with the threads of one name together. Each stack starts with the call that waited.
SELECT comm AS thread, state, round(sum(period) / 1e6, 1) AS total_ms, sum(times) AS waits,
    round(sum(period) / sum(times) / 1e6, 3) AS mean_ms,
    nullif(array_to_string(stack[kernel_frames + 1:kernel_frames + 8], ' < ', '?'), '') AS calls
FROM lives WHERE state <> 'running' GROUP BY thread, state, calls ORDER BY sum(period) DESC LIMIT $rows;

.plot flame SELECT 'wall-clock' AS event, list_concat(stack, [state, comm]) AS stack, sum(period) AS period FROM lives WHERE state <> 'running' GROUP BY 1, 2
