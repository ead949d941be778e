// Two functions over the C++ library's containers, and two over heap objects whose cost in cycles is known.
#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <vector>

#define TARGET extern "C" __attribute__((noipa))
#define MULTIPLY(x, n) asm volatile(".rept " #n "\nimul %0, %0\n.endr" : "+r"(x))

TARGET void sort_vector(std::vector<int> &numbers) { std::sort(numbers.begin(), numbers.end()); }
TARGET void push_back(std::vector<long> &numbers, long number) { numbers.push_back(number); }

// 30 cycles for each item.
TARGET long walk_list(const std::list<long> &items) {
    long x = 3;
    for (long item : items) { asm volatile("" :: "r"(item)); MULTIPLY(x, 10); }
    return x;
}

// 60 cycles for each item, which it also changes.
struct Counter { long count; };
TARGET long advance_all(std::vector<std::unique_ptr<Counter>> &counters) {
    long x = 3;
    for (auto &counter : counters) { counter->count++; MULTIPLY(x, 20); }
    return x;
}

int main() {
    std::vector<int> numbers(1000);
    for (int round = 0; round < 1000; round++) std::generate(numbers.begin(), numbers.end(), rand), sort_vector(numbers);
    std::vector<long> grown;
    for (long number = 0; number < 1000000; number++) push_back(grown, number);

    std::list<long> items;
    std::vector<std::unique_ptr<Counter>> counters;
    for (int size = 1; size <= 300; size++) {
        items.push_back(size), walk_list(items);
        counters.push_back(std::make_unique<Counter>()), advance_all(counters);
    }
}
