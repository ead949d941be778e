-- A command's time, memory and counters, averaged over a few runs.
-- $command  what to run
-- $runs = 5  how many times

SELECT name, avg(duration_time) / 1e6 AS elapsed_ms, stddev(duration_time) / 1e6 AS stddev_ms,
       sum(task_clock) / sum(duration_time) AS cpus_used, max(max_rss) / 1048576 AS max_rss_mib,
       avg(page_faults) AS page_faults, avg(context_switches) AS context_switches,
       ipc(sum(instructions), sum(cycles)) AS ipc, mpki(sum(branch_misses), sum(instructions)) AS branch_mpki
FROM counting($command, runs => $runs) GROUP BY ALL;
