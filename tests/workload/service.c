// A small healthy service, which falls ill as a line of input says: loop, lock, peer or leak.
//
//   service CGROUP.PROCS     its peer stays outside that cgroup
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define NAMED __attribute__((noipa))
enum { WORKERS = 4, LEAKED_BYTES = 16 << 10 };

static char *illness;
static pthread_mutex_t stock = PTHREAD_MUTEX_INITIALIZER;
static volatile long kept;

static int has(const char *name) { return !strcmp(illness, name); }

static long cpu_microseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

#define COMPUTE(microseconds) \
    for (long end = cpu_microseconds() + microseconds; cpu_microseconds() < end;) \
        for (volatile int round = 0; round < 20000; round++)

NAMED void render_page(void) { COMPUTE(400); }
NAMED void match_pattern(void) { COMPUTE(4000); }
NAMED void write_journal(void) { kept = usleep(30000); }
NAMED void remember_visitor(void) { kept = (long)memset(malloc(LEAKED_BYTES), 1, LEAKED_BYTES); }

NAMED void update_stock(void) {
    pthread_mutex_lock(&stock);
    if (has("lock")) write_journal();
    kept = pthread_mutex_unlock(&stock);
}

NAMED void fetch_price(int peer) {
    char byte = 0;
    if (write(peer, &byte, 1) != 1 || read(peer, &byte, 1) != 1) exit(0);
}

NAMED void *work(void *peer) {
    for (;;) {
        render_page();
        if (has("loop")) match_pattern();
        if (has("leak")) remember_visitor();
        update_stock();
        fetch_price((long)peer);
        usleep(10000 + random() % 20000);
    }
}

static void *answer(void *client) {
    for (char byte; read((long)client, &byte, 1) == 1;) {
        if (has("peer")) usleep(80000);
        if (write((long)client, &byte, 1) != 1) break;
    }
    exit(0);
}

int main(int count, char **arguments) {
    illness = mmap(NULL, 16, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int ends[WORKERS][2];
    for (int worker = 0; worker < WORKERS; worker++) socketpair(AF_UNIX, SOCK_STREAM, 0, ends[worker]);
    int is_peer = fork() == 0;
    FILE *members = fopen(arguments[count - 1], "w");
    if (!is_peer) fputs("0", members);
    if (fclose(members)) abort();
    for (int worker = 0; worker < WORKERS; worker++) {
        pthread_t thread;
        close(ends[worker][!is_peer]);
        pthread_create(&thread, NULL, is_peer ? answer : work, (void *)(long)ends[worker][is_peer]);
    }
    if (is_peer) pause();
    puts("paused");
    fflush(stdout);
    while (scanf("%15s", illness) == 1) {}
}
