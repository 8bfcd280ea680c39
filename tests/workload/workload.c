/* A program whose profile is known. Its arguments are steps, which `main` lists. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define HUGE_PAGE (2L << 20)
#define MS 1000000L
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))
#define COMPUTE(rounds) for (volatile long left = (rounds); left > 0; left--)

static char known_table[64 * PAGE] __attribute__((aligned(PAGE)));
static pthread_barrier_t gate;

static long now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

/* The three loops are aligned alike, so that they run at one speed. */
__attribute__((aligned(64))) static void sixty(long unit) { COMPUTE(unit); }
__attribute__((aligned(64))) static void thirty(long unit) { COMPUTE(unit); }
__attribute__((aligned(64))) static void ten(long unit) { COMPUTE(unit); }

static void run_for(void (*function)(long), long ns)
{
	long end = now(CLOCK_THREAD_CPUTIME_ID) + ns;

	while (now(CLOCK_THREAD_CPUTIME_ID) < end)
		function(100000);
}

static void split(long ms)
{
	for (long done = 0; done < ms; done += 100) {
		run_for(sixty, 60 * MS);
		run_for(thirty, 30 * MS);
		run_for(ten, 10 * MS);
	}
}

static void only_computes(long unit) { COMPUTE(unit); }

static char *fresh_pages(long pages)
{
	char *memory = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	madvise(memory, pages * PAGE, MADV_NOHUGEPAGE);
	return memory;
}

static void touch(volatile char *memory, long pages, long size)
{
	for (long page = 0; page < pages; page++)
		memory[page * size] = 1;
}

static void pin(long cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu % sysconf(_SC_NPROCESSORS_ONLN), &cpus);
	CHECK(sched_setaffinity(0, sizeof(cpus), &cpus) == 0);
}

/* Makes exactly that many faults in `touch`, in little memory. */
static void faults(long count, int migrates)
{
	const long lap = 500;
	char *memory = fresh_pages(lap);

	for (long done = 0; done < count; done += lap) {
		if (migrates)
			pin(done / lap);
		touch(memory, count - done < lap ? count - done : lap, PAGE);
		madvise(memory, lap * PAGE, MADV_DONTNEED);
	}
	munmap(memory, lap * PAGE);
}

static void descend(int depth, long count)
{
	if (depth > 0)
		descend(depth - 1, count);
	else
		faults(count, 0);
}

/* Says that it has got this far, and goes on when it is sent a line. */
static void pause_here(void)
{
	char byte;

	puts("paused");
	if (read(0, &byte, 1) != 1)
		exit(0);
}

struct worker {
	const char *name;
	long faults;
	int migrates;
	pthread_t thread;
};

static void *fault_then_compute(void *argument)
{
	const struct worker *worker = argument;

	prctl(PR_SET_NAME, worker->name);
	pthread_barrier_wait(&gate);
	pthread_barrier_wait(&gate);
	pin(0);
	faults(worker->faults, worker->migrates);
	/* In slices: an emulated CPU can stall for 100 ms, which the clock counts and no timer samples. */
	for (int slice = 0; slice < 10; slice++)
		run_for(only_computes, 10 * MS);
	return NULL;
}

static struct worker workers[2] = { { .name = "small", .faults = 10000 }, { .name = "large", .faults = 50000 } };

/* The two threads take their names, and wait. */
static void ready_pair(int migrates)
{
	pthread_barrier_init(&gate, NULL, 3);
	for (int index = 0; index < 2; index++) {
		workers[index].migrates = migrates;
		CHECK(pthread_create(&workers[index].thread, NULL, fault_then_compute, &workers[index]) == 0);
	}
	pthread_barrier_wait(&gate);
}

static void run_pair(void)
{
	pthread_barrier_wait(&gate);
	for (int index = 0; index < 2; index++)
		pthread_join(workers[index].thread, NULL);
}

/* Two threads that exist before the pause, and do their work after it. */
static void pair(int migrates)
{
	ready_pair(migrates);
	pause_here();
	run_pair();
}

static void *live_briefly(void *argument)
{
	long end = now(CLOCK_THREAD_CPUTIME_ID) + MS;

	faults(100, 0);
	while (now(CLOCK_THREAD_CPUTIME_ID) < end)
		only_computes(1000);
	return argument;
}

static void *do_nothing(void *argument) { return argument; }

static void *sleep_forever(void *argument)
{
	pause();
	return argument;
}

/* Prints the nanoseconds that each thread took. */
static void threads(long count, void *(*body)(void *))
{
	long start = now(CLOCK_MONOTONIC);

	for (long made = 0; made < count; made++) {
		pthread_t thread;

		CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
		if (body != sleep_forever)
			pthread_join(thread, NULL);
	}
	printf("%ld\n", (now(CLOCK_MONOTONIC) - start) / count);
}

/* Prints where its pages are, and after a pause touches them and prints each one's frame. */
static void region(long pages)
{
	char *memory = fresh_pages(pages);
	int pagemap = open("/proc/self/pagemap", O_RDONLY);

	printf("%lu\n", (uintptr_t)memory);
	pause_here();
	touch(memory, pages, PAGE);
	for (long page = 0; page < pages; page++) {
		uint64_t entry;

		CHECK(pread(pagemap, &entry, 8, ((uintptr_t)memory / PAGE + page) * 8) == 8);
		printf("%lu ", (entry & ((1UL << 55) - 1)) * PAGE);
	}
	puts("");
	close(pagemap);
}

/* Prints the address of the first. */
static void huge(long pages)
{
	char *memory = fresh_pages((pages + 1) * HUGE_PAGE / PAGE);

	memory += -(uintptr_t)memory & (HUGE_PAGE - 1);
	madvise(memory, pages * HUGE_PAGE, MADV_HUGEPAGE);
	touch(memory, pages, HUGE_PAGE);
	printf("%lu\n", (uintptr_t)memory);
}

static void join(const char *processes)
{
	int file = open(processes, O_WRONLY);

	CHECK(write(file, "0", 1) == 1);
	close(file);
}

/* Prints the nanoseconds of a round trip through pipes, to a child in another cgroup. */
static void round_trips(const char *processes)
{
	const long trips = 100000;
	int there[2], back[2];
	char byte = 0;

	CHECK(pipe(there) == 0 && pipe(back) == 0);
	pin(0);
	if (fork() == 0) {
		join(processes);
		for (long trip = 0; trip <= trips; trip++)
			CHECK(read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1);
		_exit(0);
	}
	CHECK(write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
	long start = now(CLOCK_MONOTONIC);

	for (long trip = 0; trip < trips; trip++)
		CHECK(write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
	printf("%ld\n", (now(CLOCK_MONOTONIC) - start) / trips);
	wait(NULL);
}

/* The system call fails from now on, in whatever this process becomes. */
static void forbid(long call)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { 4, code };

	CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

/* Adds up a line of fdinfo over all of the host's BPF programs, or maps. */
static long sum_of_bpf(int next_command, int open_command, const char *format)
{
	static union bpf_attr next;
	long sum = 0;

	for (; syscall(SYS_bpf, next_command, &next, sizeof(next)) == 0; next.start_id = next.next_id) {
		union bpf_attr wanted;
		char line[256];
		long value;

		memset(&wanted, 0, sizeof(wanted));
		wanted.start_id = next.next_id;
		int object = syscall(SYS_bpf, open_command, &wanted, sizeof(wanted));

		if (object < 0)
			continue;
		snprintf(line, sizeof(line), "/proc/self/fdinfo/%d", object);
		FILE *facts = fopen(line, "r");

		CHECK(facts);
		while (fgets(line, sizeof(line), facts))
			sum += sscanf(line, format, &value) == 1 ? value : 0;
		fclose(facts);
		close(object);
	}
	return sum;
}

int main(int count, char **steps)
{
	setlinebuf(stdout);
	for (int index = 1; index < count; index++) {
		const char *step = steps[index], *text = strchr(step, '=') ? strchr(step, '=') + 1 : "";
		long number = atol(text);

#define IS(name) (strcspn(step, "=") == strlen(name) && strncmp(step, name, strlen(name)) == 0)
		if (IS("join")) join(text);
		else if (IS("pause")) pause_here();
		else if (IS("name")) prctl(PR_SET_NAME, text);
		else if (IS("pin")) pin(number);
		else if (IS("split")) split(number);
		else if (IS("compute")) run_for(only_computes, number * MS);
		else if (IS("faults")) faults(number, 0);
		else if (IS("storm")) descend(5, number);
		else if (IS("pair")) pair(number);
		else if (IS("ready-pair")) ready_pair(number);
		else if (IS("run-pair")) run_pair();
		else if (IS("brief-threads")) threads(number, live_briefly);
		else if (IS("empty-threads")) threads(number, do_nothing);
		else if (IS("sleeping-threads")) threads(number, sleep_forever);
		else if (IS("region")) region(number);
		else if (IS("huge")) huge(number);
		else if (IS("table")) touch(known_table, sizeof(known_table) / PAGE, PAGE);
		else if (IS("round-trips")) round_trips(text);
		else if (IS("uid")) CHECK(setgid(number) == 0 && setuid(number) == 0);
		else if (IS("print-uid")) printf("%d\n", getuid());
		else if (IS("print-ten")) printf("%lu\n", (uintptr_t)ten);
		else if (IS("close")) close(number);
		else if (IS("sleep")) sleep(number);
		else if (IS("time-bpf")) CHECK(syscall(SYS_bpf, BPF_ENABLE_STATS, &(int){BPF_STATS_RUN_TIME}, sizeof(int)) >= 0);
		else if (IS("print-bpf-time")) printf("%ld\n", sum_of_bpf(BPF_PROG_GET_NEXT_ID, BPF_PROG_GET_FD_BY_ID, "run_time_ns: %ld"));
		else if (IS("print-bpf-memory")) printf("%ld\n", sum_of_bpf(BPF_MAP_GET_NEXT_ID, BPF_MAP_GET_FD_BY_ID, "memlock: %ld"));
		else if (IS("forbid")) forbid(number);
		else if (IS("exec")) CHECK(execvp(steps[index + 1], steps + index + 1) == 0);
		else if (IS("exit")) return number;
		else return 98;
	}
	return 0;
}
