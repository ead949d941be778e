// Google Benchmark's default measurement of a function of peers.c.
#include <benchmark/benchmark.h>

extern "C" long chain17(long);

static void chained(benchmark::State &state) {
    long x = 3;
    for (auto _ : state) benchmark::DoNotOptimize(x = chain17(x));
}
BENCHMARK(chained);
BENCHMARK_MAIN();
