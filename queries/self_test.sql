-- Whether this machine's hardware counters give known answers. Its output is what a bug report needs.

SELECT name, pmu, status, detail FROM self_test();

-- benchmark reads its counters in generated code of its own. A multiply is one instruction, and takes 3 cycles, or 4 on Bulldozer.
SELECT 'benchmark' AS name, source.cycles AS source,
       CASE WHEN p50(cycles / operations) BETWEEN 2.85 AND 4.2 AND p50(instructions / operations) BETWEEN 0.99 AND 1.01 THEN 'ok'
            ELSE 'failed' END AS status,
       p50(cycles / operations) AS cycles, p50(instructions / operations) AS instructions, harness.passes
FROM benchmark('imul rax, rax', mode => 'latency', events => 'cycles,instructions', samples => 20, runs => 2)
WHERE version() LIKE '%x86_64%'
GROUP BY ALL
UNION ALL BY NAME
SELECT 'benchmark' AS name, 'skipped' AS status WHERE version() NOT LIKE '%x86_64%';
