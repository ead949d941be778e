-- A target's throughput with its first instruction at each alignment.
-- $target  a function, region or snippet

-- alignment: the code starts at a multiple of this, and not of twice this. slowdown: against the best.
-- plot: bar x=alignment y=cycles
SELECT alignment, cycles, p10, p90, cycles / min(cycles) OVER () - 1 AS slowdown
FROM (
    SELECT config.code AS alignment, p10(cycles / operations) AS p10, p50(cycles / operations) AS cycles, p90(cycles / operations) AS p90
    FROM benchmark($target, mode => 'throughput', config => {code: [1, 2, 4, 8, 16, 32, 64]})
    GROUP BY ALL
)
ORDER BY alignment;
