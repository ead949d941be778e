-- A target's latency with its data in L1, L2, L3 and memory.
-- $target = mov rax, [rdi]  a function, region or snippet

-- extra: the cycles that the level adds to a call.
-- plot: bar x=level y=cycles
WITH levels AS (
    SELECT config.dcache, p10(cycles / operations) AS p10, p50(cycles / operations) AS cycles, p90(cycles / operations) AS p90
    FROM benchmark($target, mode => 'latency', config => {dcache: ['hot', 'warm', 'cool', 'cold']})
    GROUP BY ALL
)
SELECT dcache, level, cycles, p10, p90, cycles - first_value(cycles) OVER (ORDER BY position) AS extra
FROM levels JOIN (VALUES ('hot', 'L1', 1), ('warm', 'L2', 2), ('cool', 'L3', 3), ('cold', 'memory', 4)) AS names(dcache, level, position) USING (dcache)
ORDER BY position;
