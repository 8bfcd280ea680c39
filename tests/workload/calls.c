// Takes one page fault at the end of each of some known stacks.
//
//   calls few     100 in main;load;parse, 300 in main;save;parse and 50 in main;save, all through `fault`,
//                 and then writes 10, 200 and 3,000 bytes to /dev/null, the last under the name `writer`
//   calls many    16,384 stacks, which have 120,000 frames between them
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static volatile char *page;

static void fault(int times) {
    while (times--) {
        *page = 1; // The one line with faults.
        madvise((void *)page, 1, MADV_DONTNEED);
    }
}

static void parse(int times) { fault(times); }
static void load(void) { parse(100); }

static void save(void) {
    parse(300);
    fault(50);
}

static void third(void) { parse(1); }
static void second(void) { third(); }
static void first(void) { second(); }

static void north(int levels), east(int levels), south(int levels), west(int levels);

#define BRANCH(name)                                                        \
    static void name(int levels) {                                          \
        if (levels == 1) return first();                                    \
        /* So that no ring overflows. */                                    \
        if (levels == 3) usleep(1000);                                      \
        north(levels - 1), east(levels - 1), south(levels - 1), west(levels - 1); \
    }
BRANCH(north)
BRANCH(east)
BRANCH(south)
BRANCH(west)

int main(int count, char **arguments) {
    static char bytes[3000];
    int sink = open("/dev/null", O_WRONLY);
    page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (count > 1 && !strcmp(arguments[1], "many")) {
        north(8);
        return 0;
    }
    load();
    save();
    long written = write(sink, bytes, 10) + write(sink, bytes, 200);
    prctl(PR_SET_NAME, "writer");
    return written + write(sink, bytes, 3000) != 3210;
}
