-- This machine's CPUs, and the events that it can count.

SELECT model, core_type, count(*) AS cpus, tsc_frequency / 1e9 AS tsc_ghz,
       l1d_size / 1024 AS l1d_kib, l2_size / 1024 AS l2_kib, l3_size / 1024 AS l3_kib
FROM cpus() GROUP BY ALL ORDER BY core_type DESC;

SELECT kind, count(*) FILTER (WHERE available) AS available, count(*) AS known
FROM events() GROUP BY ALL ORDER BY kind;
