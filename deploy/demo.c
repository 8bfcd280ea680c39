// Three small services for the quickstart, each with something to find.
//
//   demo shop     computes, and every few seconds has a spike
//   demo orders   mostly waits for a lock, which one thread holds while it writes
//   demo cache    leaks, up to 128 MiB
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noinline)) static

enum { PRICES = 4096, SESSION_BYTES = 16 << 10, MOST_SESSIONS = 8192, SPIKE_SECONDS = 7 };

static pthread_mutex_t stock = PTHREAD_MUTEX_INITIALIZER;
static volatile unsigned long result;
static void *volatile newest_session;

FUNCTION void checksum(int rounds) {
    unsigned long hash = 5381;
    for (int round = 0; round < rounds; round++) {
        hash = hash * 33 + result;
        hash ^= hash % 8191;
    }
    result = hash;
}

FUNCTION int compare_prices(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

FUNCTION void sort_by_price(void) {
    int prices[PRICES];
    for (int item = 0; item < PRICES; item++) prices[item] = rand() % 10000;
    qsort(prices, PRICES, sizeof *prices, compare_prices);
}

FUNCTION void parse_request(void) { checksum(40000); }
FUNCTION void escape_html(void) { checksum(60000); }

FUNCTION void render_page(void) {
    sort_by_price();
    escape_html();
}

FUNCTION void rebuild_index(void) {
    for (int part = 0; part < 600; part++) sort_by_price();
}

FUNCTION void serve_shop(void) {
    for (time_t rebuilt = 0;; usleep(4000)) {
        parse_request();
        render_page();
        if (time(NULL) >= rebuilt + SPIKE_SECONDS) {
            rebuilt = time(NULL);
            rebuild_index();
        }
    }
}

FUNCTION void write_journal(void) { usleep(15000); }

FUNCTION void update_stock(void) {
    pthread_mutex_lock(&stock);
    write_journal();
    pthread_mutex_unlock(&stock);
}

FUNCTION void *take_orders(void *unused) {
    for (;; usleep(2000)) {
        parse_request();
        update_stock();
    }
    return unused;
}

FUNCTION void remember_session(void) { newest_session = memset(malloc(SESSION_BYTES), 1, SESSION_BYTES); }

FUNCTION void serve_cache(void) {
    for (long sessions = 0;; usleep(50000)) {
        parse_request();
        if (sessions++ < MOST_SESSIONS) remember_session();
    }
}

int main(int count, char **arguments) {
    if (count < 2) return 2;
    if (!strcmp(arguments[1], "shop")) serve_shop();
    if (!strcmp(arguments[1], "cache")) serve_cache();
    pthread_t thread;
    for (int worker = 0; worker < 3; worker++) pthread_create(&thread, NULL, take_orders, NULL);
    take_orders(NULL);
}
