// Threads whose waits are known. Each mode says "paused" once they wait, and ends with its input.
//
//   waiting kinds            one thread in each kind of wait, an idle pool, and a deadlock
//   waiting crowd THREADS    so many that sleep
//   waiting timed SECONDS    waits of 50 us, 500 ms and for ever, and a contended mutex;
//                            it starts with a line of input, and prints the first two's nanoseconds
//   waiting unreadable       a thread waits for a mutex whose page takes for ever to read
//   waiting pipe ROUNDS      prints the nanoseconds of a round trip between two threads
#define _GNU_SOURCE
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NAMED __attribute__((noipa))
// Storing a call's result keeps the call from becoming a jump.
static volatile int kept;

static pthread_mutex_t locks[3] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t held, crossed;

static long nanoseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void spawn(void *(*run)(void *), const char *name, long argument) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    if (pthread_create(&thread, &small, run, (void *)argument)) abort();
    pthread_setname_np(thread, name);
}

static void await_input(void) {
    puts("paused");
    fflush(stdout);
    if (getchar() == EOF) exit(0);
}

#define AWAIT_SIGNAL() \
    pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER; \
    pthread_cond_t never = PTHREAD_COND_INITIALIZER; \
    for (pthread_mutex_lock(&own);;) pthread_cond_wait(&never, &own)

NAMED void in_sleep(void) { kept = sleep(100000); }
NAMED void in_poll(void) { kept = poll(NULL, 0, -1); }
NAMED void in_condition(void) { AWAIT_SIGNAL(); }
NAMED void in_lock(pthread_mutex_t *lock) { kept = pthread_mutex_lock(lock); }

NAMED void in_pipe(void) {
    int ends[2];
    kept = pipe(ends) + read(ends[0], ends, 1);
}

NAMED void in_network(void) {
    int ends[2];
    kept = socketpair(AF_UNIX, SOCK_STREAM, 0, ends) + read(ends[0], ends, 1);
}

NAMED void *serve(void *wait) {
    ((void (*)(void))wait)();
    return NULL;
}

NAMED void *await_work(void *unused) {
    AWAIT_SIGNAL();
    return unused;
}

NAMED void *hold(void *unused) {
    pthread_mutex_lock(&locks[2]);
    pthread_barrier_wait(&held);
    in_sleep();
    return unused;
}

NAMED void *want(void *unused) {
    pthread_barrier_wait(&held);
    in_lock(&locks[2]);
    return unused;
}

NAMED void *cross(void *first) {
    pthread_mutex_lock(&locks[(long)first]);
    pthread_barrier_wait(&crossed);
    in_lock(&locks[1 - (long)first]);
    return NULL;
}

static void kinds(void) {
    pthread_barrier_init(&held, NULL, 2);
    pthread_barrier_init(&crossed, NULL, 2);
    spawn(serve, "poll", (long)in_poll);
    spawn(serve, "condition", (long)in_condition);
    spawn(serve, "pipe", (long)in_pipe);
    spawn(serve, "network", (long)in_network);
    spawn(hold, "holder", 0);
    spawn(want, "wanter", 0);
    spawn(cross, "left", 0);
    spawn(cross, "right", 1);
    for (int count = 0; count < 5; count++) spawn(await_work, "pool", 0);
}

// Its own system call, so that the instruction alone says where it waits.
#ifdef __x86_64__
#define REST(length) ({ \
    long result = SYS_nanosleep; \
    asm volatile("syscall" : "+a"(result) : "D"(&(struct timespec){0, length}), "S"(0L) : "rcx", "r11", "memory"); \
})
#else
#define REST(length) (kept = nanosleep(&(struct timespec){0, length}, NULL))
#endif

NAMED void briefly(void) { REST(50000); }
NAMED void at_length(void) { REST(500000000); }

NAMED void *contend(void *holding) {
    for (;;) {
        in_lock(&locks[0]);
        REST((long)holding);
        pthread_mutex_unlock(&locks[0]);
        REST((long)holding + 1000000);
    }
}

static long time_away(void (*wait)(void)) {
    long away = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - nanoseconds(CLOCK_MONOTONIC);
    wait();
    return away + nanoseconds(CLOCK_MONOTONIC) - nanoseconds(CLOCK_THREAD_CPUTIME_ID);
}

static void timed(long seconds) {
    spawn(serve, "sleeper", (long)in_sleep);
    spawn(contend, "holder", 20000000);
    spawn(contend, "wanter", 0);
    prctl(PR_SET_TIMERSLACK, 1);
    await_input();
    long now = nanoseconds(CLOCK_MONOTONIC), end = now + seconds * 1000000000, due = now, brief = 0, lengthy = 0;
    for (; now < end; now = nanoseconds(CLOCK_MONOTONIC)) {
        while (nanoseconds(CLOCK_MONOTONIC) < now + 50000) {}
        if (now < due) {
            brief += time_away(briefly);
        } else {
            lengthy += time_away(at_length);
            due = now + 2000000000 + random() % 2000000000;
        }
    }
    printf("%ld %ld\n", brief, lengthy);
}

NAMED void *want_for_ever(void *lock) {
    in_lock(lock);
    return NULL;
}

// Nothing answers the page's faults, as with a file on a mount that has stalled.
static void unreadable(void) {
    long size = getpagesize();
    pthread_mutex_t *lock = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(lock);
    spawn(want_for_ever, "unreadable", (long)lock);
    await_input();
    int faults = syscall(SYS_userfaultfd, 0);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register page = {.range = {(long)lock, size}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    if (ioctl(faults, UFFDIO_API, &api) || ioctl(faults, UFFDIO_REGISTER, &page)) abort();
    madvise(lock, size, MADV_DONTNEED);
}

static int there[2], back[2];

static void *echo(void *byte) {
    while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) {}
    return NULL;
}

static void round_trips(long rounds) {
    if (pipe(there) || pipe(back)) abort();
    spawn(echo, "echo", 0);
    long began = nanoseconds(CLOCK_MONOTONIC), byte = 0;
    for (long round = 0; round < rounds; round++) {
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) abort();
    }
    printf("%f\n", (double)(nanoseconds(CLOCK_MONOTONIC) - began) / rounds);
    exit(0);
}

int main(int count, char **arguments) {
    long number = count > 2 ? atol(arguments[2]) : 0;
    if (!strcmp(arguments[1], "kinds")) kinds();
    if (!strcmp(arguments[1], "timed")) timed(number);
    if (!strcmp(arguments[1], "unreadable")) unreadable();
    if (!strcmp(arguments[1], "pipe")) round_trips(number);
    for (; !strcmp(arguments[1], "crowd") && number > 0; number--) spawn(serve, "crowd", (long)in_sleep);
    await_input();
}
