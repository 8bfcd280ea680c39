// `keep` holds on to 64 MiB in all, and `churn` frees all that it takes. It says "paused" before
// and after, and goes on at a line of input.
//
//   keeping LAYOUT MILLISECONDS
//
//   apart      churn has mappings of its own, and keep takes 16 KiB at a time from the heap
//   reused     both take mappings, so keep gets addresses that churn has had
//   small      both take 1 KiB from one heap, so churn is the first to touch each page
//   unwritten  as small, but keep writes to none of its blocks
//   populated  keep has the kernel fill its mappings, without a fault
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { KIB = 1024, KEPT = 64 * KIB * KIB, BURSTS = 256, MOST_CHURNED = 32 };

static const struct layout {
    const char *name;
    long kept_bytes, written_bytes, churned_bytes, churned_blocks;
} layouts[] = {
    {"apart", 16 * KIB, 16 * KIB, 160 * KIB, 1},
    {"reused", 256 * KIB, 256 * KIB, 256 * KIB, 10},
    {"small", KIB, KIB, KIB, MOST_CHURNED},
    {"unwritten", KIB, 0, KIB, MOST_CHURNED},
    {"populated", 256 * KIB, 0, 160 * KIB, 1},
};

// A function would have a frame of its own, even where it is inlined.
#define FILL(memory, bytes) ({ \
    volatile long *block = memory; \
    for (long word = 0; word < (bytes) / 8; word++) block[word] = word; \
    (void *)block; \
})

void *volatile last_kept;

__attribute__((noipa)) void keep(const struct layout *layout) {
    if (!strcmp(layout->name, "populated")) {
        last_kept = mmap(NULL, layout->kept_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    } else {
        last_kept = FILL(malloc(layout->kept_bytes), layout->written_bytes);
    }
}

__attribute__((noipa)) void churn(const struct layout *layout) {
    void *blocks[MOST_CHURNED];
    long count = 0;
    for (; count < layout->churned_blocks; count++) blocks[count] = FILL(malloc(layout->churned_bytes), layout->churned_bytes);
    while (count > 0) free(blocks[--count]);
}

static void await_input(void) {
    puts("paused");
    fflush(stdout);
    if (getchar() == EOF) exit(0);
}

int main(int count, char **arguments) {
    const struct layout *layout = layouts;
    if (count < 3) abort();
    while (strcmp(layout->name, arguments[1])) layout++;
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
    // The heap then has no room to spare for churn's large blocks.
    mallopt(M_TOP_PAD, 0);
    await_input();
    for (int burst = 0; burst < BURSTS; burst++) {
        for (long bytes = 0; bytes < KEPT / BURSTS; bytes += layout->kept_bytes) {
            churn(layout);
            keep(layout);
        }
        usleep(atol(arguments[2]) * 1000 / BURSTS);
    }
    await_input();
}
