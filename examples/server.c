/* The program that waits.md and slow-calls.md measure. Most requests are fast. A few wait for a lock or rebuild a cache. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static volatile long sink;
static void *volatile cache;

__attribute__((noinline)) void parse(int size) {
    for (int i = 0; i < 100 * size; i++) sink = sink * 31 + i;
}

__attribute__((noinline)) void deduplicate(int size) {
    for (int i = 0; i < size; i++)
        for (int j = 0; j < i; j++) sink = sink * 31 + j;
}

/* Leaks the old cache. */
__attribute__((noinline)) void rebuild_cache(void) {
    cache = malloc(65536);
    for (int i = 0; i < 4000000; i++) sink = sink * 31 + i;
}

__attribute__((noinline)) void handle(int request) {
    int size = 100 + request % 300;
    parse(size);
    deduplicate(size);
    pthread_mutex_lock(&lock);
    if (request % 250 == 0) rebuild_cache();
    pthread_mutex_unlock(&lock);
}

/* Holds the lock during a slow write, which the first sleep stands for. */
static void *flush_log(void *unused) {
    for (;;) {
        pthread_mutex_lock(&lock);
        usleep(10000);
        pthread_mutex_unlock(&lock);
        usleep(30000);
    }
    return unused;
}

int main(void) {
    pthread_t flusher;
    pthread_create(&flusher, NULL, flush_log, NULL);
    for (int request = 1; request <= 3000; request++) handle(request);
    return 0;
}
