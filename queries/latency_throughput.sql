-- A target's latency against its throughput, in cycles.
-- $target  a function or snippet

-- overlap: how many calls the core works on at once. Well above 1, one call is bound by its chain of dependencies.
SELECT name, latency, throughput, latency / throughput AS overlap
FROM (
    SELECT name,
           p50(cycles / operations) FILTER (WHERE mode = 'latency') AS latency,
           p50(cycles / operations) FILTER (WHERE mode = 'throughput') AS throughput
    FROM benchmark($target)
    GROUP BY name
);
