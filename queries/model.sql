-- The cost model's latencies beside those that benchmark measures on this machine.
-- $code = add rax, rbx; imul rax, rax; shl rax, 3; lea rax, [rax+rbx*4+1]; popcnt rax, rax; bsr rax, rax; bswap rax; crc32 rax, rbx; shld rax, rbx, 7; cmovz rax, rbx; paddd xmm0, xmm1; pmulld xmm0, xmm1; pshufb xmm0, xmm1; addsd xmm0, xmm1; mulsd xmm0, xmm1; divsd xmm0, xmm1; sqrtsd xmm0, xmm0; cvtdq2ps xmm0, xmm0  instructions that each depend on their own result, separated by '; '

WITH measured AS (
    SELECT array_position(string_to_array($code, '; '), name) - 1 AS position, median(cycles / operations) AS cycles
    FROM benchmark(string_to_array($code, '; '), mode => 'latency', events => 'cycles', samples => 20)
    GROUP BY ALL
)
SELECT assembly, uops, throughput,
       -- Cycles, by the model and by measurement.
       latency, round(cycles, 2) AS measured,
       -- By more than a tenth, and more than a quarter of a cycle.
       abs(cycles - latency) > greatest(0.1 * latency, 0.25) AS differs
FROM analyze($code) JOIN measured ON index = position
ORDER BY index;
