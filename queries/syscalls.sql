-- The system calls of a command or a process: count, time, percentiles and errors, by call and by descriptor. It needs root.
-- $command = ''  what to run
-- $stdin = ''  a file for the command's standard input
-- $pid = ''  or a running process, or several with commas; their children are observed too
-- $duration = ''  when to stop; for a pid, 5s
-- $rows = 50  how many calls and descriptors to show

CREATE OR REPLACE TABLE system_calls AS
WITH hits AS (
    SELECT pid, tid, time, fields.id AS id, fields.args[1] AS first_argument, fields.ret AS result
    FROM sampling(nullif($command::text, ''), pid => string_split(nullif($pid::text, ''), ',')::BIGINT[], children => true,
        duration => coalesce(nullif($duration::text, ''), CASE WHEN $pid::text <> '' THEN '5s' END), stdin => nullif($stdin::text, ''),
        events => 'raw_syscalls:sys_enter,raw_syscalls:sys_exit')),
pairs AS (
    SELECT pid, id, result, time, lag(time) OVER thread AS entered, lag(id) OVER thread AS entered_id,
        lag(first_argument) OVER thread AS argument, lead(first_argument) OVER thread IS NULL AS is_last
    FROM hits WINDOW thread AS (PARTITION BY tid ORDER BY time)),
returns AS (
    -- The return from a signal handler has no number of its own, and an exec between 32 and 64 bits returns with another.
    SELECT *, argument IS NOT NULL AND (id IN (entered_id, -1) OR (syscall_name(id) = syscall_name(entered_id)) IS TRUE) AS is_paired
    FROM pairs WHERE result IS NOT NULL)
SELECT pid, coalesce(syscall_name(if(is_paired, entered_id, id)), if(is_paired, entered_id, id)::text) AS syscall,
    CASE WHEN is_paired THEN time - entered END AS duration_time, CASE WHEN is_paired THEN argument END AS argument,
    result BETWEEN -4095 AND -1 AS has_failed
FROM returns
-- A new thread returns from its parent's call too. A call that an exit or an exec cut short never returns to the program.
WHERE (is_paired OR result <> 0 OR coalesce(syscall_name(id), '') NOT IN ('clone', 'clone3', 'fork', 'vfork'))
    AND NOT (is_last AND result BETWEEN -516 AND -512);

-- The calls that returned, costliest first. Their time includes waiting.
SELECT syscall, count(*) AS calls, count_if(has_failed) AS errors, round(sum(duration_time) / 1e6, 3) AS total_ms,
    round(p50(duration_time) / 1e3, 1) AS p50_us, round(p99(duration_time) / 1e3, 1) AS p99_us,
    round(max(duration_time) / 1e3, 1) AS max_us
FROM system_calls GROUP BY syscall ORDER BY sum(duration_time) DESC NULLS LAST, syscall LIMIT $rows;

-- The same by descriptor. One number may stand for several files in turn.
SELECT pid, argument & 0xffffffff AS fd, syscall, count(*) AS calls, count_if(has_failed) AS errors,
    round(sum(duration_time) / 1e6, 3) AS total_ms, round(p50(duration_time) / 1e3, 1) AS p50_us,
    round(p99(duration_time) / 1e3, 1) AS p99_us, round(max(duration_time) / 1e3, 1) AS max_us
FROM system_calls
WHERE argument & 0x80000000 = 0 AND syscall IN (
    'read', 'write', 'pread64', 'pwrite64', 'readv', 'writev', 'preadv', 'pwritev', 'preadv2', 'pwritev2', 'sendfile',
    'splice', 'copy_file_range', 'lseek', 'close', 'fstat', 'fstatfs', 'fcntl', 'ioctl', 'flock', 'fsync', 'fdatasync',
    'sync_file_range', 'syncfs', 'fallocate', 'ftruncate', 'fadvise64', 'getdents64', 'accept', 'accept4', 'connect',
    'bind', 'listen', 'shutdown', 'recvfrom', 'recvmsg', 'recvmmsg', 'sendto', 'sendmsg', 'sendmmsg', 'getsockopt',
    'setsockopt', 'epoll_ctl', 'epoll_wait', 'epoll_pwait', 'epoll_pwait2', 'io_uring_enter')
GROUP BY ALL ORDER BY sum(duration_time) DESC, pid, fd, syscall LIMIT $rows;
