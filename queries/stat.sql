-- A command's time, memory and counters, with what perf stat -d derives from them, averaged over a few runs.
-- $command  what to run
-- $stdin = ''  a file for the command's standard input
-- $runs = 5  how many times

-- Events in braces are counted at the same moments, so their ratio holds even when the counters take turns.
-- The empty row supplies the top-down columns where this machine cannot count them.
WITH counts AS (
    FROM counting($command, runs => $runs, stdin => nullif($stdin::text, ''), events =>
        'task-clock,context-switches,cpu-migrations,page-faults,{cycles,instructions},{branches,branch-misses},' ||
        '{L1-dcache-loads,L1-dcache-load-misses},{LLC-loads,LLC-load-misses},stalled-cycles-frontend,stalled-cycles-backend' ||
        CASE WHEN can_count('topdown-*') THEN ',topdown-*' ELSE '' END)
    UNION ALL BY NAME
    SELECT 0 AS topdown_retiring, 0 AS topdown_bad_spec, 0 AS topdown_fe_bound, 0 AS topdown_be_bound,
           {topdown_retiring: 0.0} AS running
    WHERE false
)
-- Rates are per second of CPU time. Shares and miss rates are fractions of 1. A mean leaves out the runs in which its
-- event never got a counter. running is the share of the time for which each event was counted.
SELECT name, avg(duration_time) / 1e6 AS elapsed_ms, stddev(duration_time) / 1e6 AS stddev_ms,
       sum(task_clock) / sum(duration_time) AS cpus_used, max(max_rss) / 1048576 AS max_rss_mib,
       avg(page_faults) AS page_faults, avg(context_switches) AS context_switches,
       ipc(avg(instructions), avg(cycles)) AS ipc, mpki(avg(branch_misses), avg(instructions)) AS branch_mpki,
       avg(cycles) AS cycles, avg(instructions) AS instructions, avg(cycles) / avg(task_clock) AS ghz,
       avg(page_faults) / avg(task_clock) * 1e9 AS page_faults_per_second,
       avg(context_switches) / avg(task_clock) * 1e9 AS context_switches_per_second,
       avg(cpu_migrations) / avg(task_clock) * 1e9 AS cpu_migrations_per_second,
       avg(branches) / avg(task_clock) * 1e9 AS branches_per_second,
       avg(l1_dcache_loads) / avg(task_clock) * 1e9 AS l1_dcache_loads_per_second,
       avg(llc_loads) / avg(task_clock) * 1e9 AS llc_loads_per_second,
       avg(stalled_cycles_frontend) / avg(cycles) AS frontend_stalled_share,
       avg(stalled_cycles_backend) / avg(cycles) AS backend_stalled_share,
       avg(branch_misses) / avg(branches) AS branch_miss_rate,
       avg(l1_dcache_load_misses) / avg(l1_dcache_loads) AS l1_dcache_miss_rate,
       avg(llc_load_misses) / avg(llc_loads) AS llc_miss_rate,
       topdown(avg(topdown_retiring), avg(topdown_bad_spec), avg(topdown_fe_bound), avg(topdown_be_bound)) AS topdown,
       {cycles: avg(running.cycles), instructions: avg(running.instructions),
        branches: avg(running.branches), branch_misses: avg(running.branch_misses),
        l1_dcache_loads: avg(running.l1_dcache_loads), l1_dcache_load_misses: avg(running.l1_dcache_load_misses),
        llc_loads: avg(running.llc_loads), llc_load_misses: avg(running.llc_load_misses),
        stalled_cycles_frontend: avg(running.stalled_cycles_frontend),
        stalled_cycles_backend: avg(running.stalled_cycles_backend), topdown: avg(running.topdown_retiring)} AS running
FROM counts GROUP BY name;
