/* Built optimised and without frame pointers. -DNAME tells one build from another. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/bpf.h>
#include <linux/sched.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef NAME
#define NAME leaf
#endif
#define PAGE 4096L
#define PAGES 100
#define MS 1000000L
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))
#define OWN_FRAME __attribute__((noipa))
#define INLINED static inline __attribute__((always_inline))

static volatile long sink;
static void (*generated)(volatile char *);

static long now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

OWN_FRAME void NAME(volatile char *page) { *page = 1; }

/* Makes exactly PAGES faults in `touch`. */
OWN_FRAME static void fault_in(void (*touch)(volatile char *))
{
	char *memory = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long page = 0; page < PAGES; page++)
		touch(memory + page * PAGE);
	munmap(memory, PAGES * PAGE);
}

void entry(void) { fault_in(NAME); }

INLINED long innermost(long value) { return value * sink + (value >> 7); }

INLINED void middle(void)
{
	for (long round = 0; round < 10000; round++)
		sink = innermost(round);
}

OWN_FRAME static void compute(long ms)
{
	for (long end = now(CLOCK_THREAD_CPUTIME_ID) + ms * MS; now(CLOCK_THREAD_CPUTIME_ID) < end;)
		middle();
}

OWN_FRAME static void recurse(long depth, long ms)
{
	volatile char frame[200];

	frame[0] = 0;
	depth > 0 ? recurse(depth - 1, ms) : compute(ms);
	sink += frame[0];
}

OWN_FRAME static void handler(int signal)
{
	for (long end = now(CLOCK_THREAD_CPUTIME_ID) + 500 * MS; now(CLOCK_THREAD_CPUTIME_ID) < end;)
		for (int round = 0; round < 1000; round++)
			sink = now(CLOCK_MONOTONIC) + signal;
}

OWN_FRAME static void interrupted(void)
{
	signal(SIGUSR1, handler);
	raise(SIGUSR1);
	sink++;
}

/* Each prints how long it really slept. */
OWN_FRAME static void sleep_for(long ms)
{
	long start = now(CLOCK_MONOTONIC);

	usleep(ms * 1000);
	printf("%ld ", now(CLOCK_MONOTONIC) - start);
}

OWN_FRAME static void long_sleep(void) { sleep_for(300), sink++; }
OWN_FRAME static void short_sleep(void) { sleep_for(100), sink--; }

static void pause_here(void)
{
	char byte;

	puts("paused");
	CHECK(read(0, &byte, 1) == 1);
}

/* Prints where the library's entry was. */
static void load(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);

	CHECK(library);
	void (*call)(void) = dlsym(library, "entry");
	printf("%p\n", (void *)call);
	call();
	dlclose(library);
}

static void *outlive_main(void *argument)
{
	pause_here();
	entry();
	exit(argument != NULL);
}

static void *become(void *program)
{
	execl(program, program, "faults", NULL);
	exit(97);
}

static void in_thread(void *(*body)(void *), const char *argument)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, body, (void *)argument) == 0);
}

/* A child runs this program's faults, and then one with the same pid runs another's. */
static void reuse_pid(const char *program)
{
	pid_t pid = fork();

	if (pid == 0)
		entry(), _exit(0);
	wait(NULL);
	struct clone_args again = { .exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1 };
	long second = syscall(SYS_clone3, &again, sizeof(again));
	if (second == 0)
		become((void *)program);
	CHECK(second == pid);
	wait(NULL);
}

/* Runs new code and returns it. It is added to the perf map unless it has no name. */
static void *run_generated(const char *name)
{
#ifdef __aarch64__
	static const uint32_t store[] = { 0x39000001, 0xd65f03c0 };
#else
	static const uint8_t store[] = { 0xc6, 0x07, 0x01, 0xc3 };
#endif
	char *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[64];

	memcpy(code, store, sizeof(store));
	__builtin___clear_cache(code, code + PAGE);
	if (*name) {
		sprintf(path, "/tmp/perf-%d.map", getpid());
		FILE *map = fopen(path, "a");
		CHECK(map);
		fprintf(map, "%lx %zx %s\n", (uintptr_t)code, sizeof(store), name);
		fclose(map);
	}
	generated = (void (*)(volatile char *))code;
	fault_in(generated);
	return code;
}

/* Runs new code, and names it in a jitdump only after a pause, as a runtime that buffers does. */
static void dump_late(void)
{
	char path[64];

	sprintf(path, "jit-%d.dump", getpid());
	FILE *dump = fopen(path, "w+");
	CHECK(dump && mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0) != MAP_FAILED);
	uintptr_t code = (uintptr_t)run_generated("");
	uint64_t header[5] = { 0x14A695444, sizeof(header) };
	uint64_t record[8] = { sizeof(record) << 32, 0, 0, code, code, 8 };

	strcpy((char *)&record[7], "late");
	pause_here();
	CHECK(fwrite(header, sizeof(header), 1, dump) && fwrite(record, sizeof(record), 1, dump) && fclose(dump) == 0);
}

/* Runs a BPF program that is attached to nothing, and waits for it to be freed. */
static void run_bpf(const char *name)
{
	static struct bpf_insn code[2000] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1 } };
	static char packet[64];

	for (int index = 1; index < 2000; index++)
		code[index] = (struct bpf_insn){ .code = index < 1999 ? BPF_ALU64 | BPF_MUL | BPF_X : BPF_JMP | BPF_EXIT };
	static union bpf_attr program = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = 2000 }, run;
	memset(&run, 0, sizeof(run));
	memset(program.prog_name, 0, sizeof(program.prog_name));
	program.insns = (uintptr_t)code, program.license = (uintptr_t)"MIT";
	strcpy(program.prog_name, name);
	run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &program, sizeof(program));
	run.test.data_in = (uintptr_t)packet, run.test.data_size_in = sizeof(packet), run.test.repeat = 200000;
	CHECK(syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)) == 0);
	close(run.test.prog_fd);
	usleep(200000);
}

/* Slowly enough that only a reader which is stopped loses their records. */
static void map_much_code(void)
{
	cpu_set_t here;

	CPU_ZERO(&here);
	CPU_SET(sched_getcpu(), &here);
	sched_setaffinity(0, sizeof(here), &here);
	for (int mapping = 0; mapping < 5000; mapping++) {
		munmap(mmap(NULL, PAGE, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), PAGE);
		usleep(200);
	}
}

OWN_FRAME static void on_roof(volatile char *memory)
{
	for (long page = 0; page < 10; page++)
		memory[page * PAGE] = 1;
}

/* Each frame takes 256 bytes. At the top it pauses, makes 10 faults, and pauses again. */
OWN_FRAME static void storey(long left)
{
	volatile char frame[232];

	frame[0] = 0;
	if (left > 1) {
		storey(left - 1);
	} else {
		pause_here();
		on_roof(mmap(NULL, 10 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
		pause_here();
	}
	sink += frame[0];
}

static void *tower(void *unused)
{
	storey(1000);
	return unused;
}

static void tower_in_thread(void)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, tower, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

int main(int count, char **steps)
{
	setlinebuf(stdout);
	for (int index = 1; index < count; index++) {
		const char *step = steps[index], *text = strchr(step, '=') ? strchr(step, '=') + 1 : "";
#define IS(name) (strcspn(step, "=") == strlen(name) && strncmp(step, name, strlen(name)) == 0)
		if (IS("faults")) entry();
		else if (IS("pause")) pause_here();
		else if (IS("compute")) recurse(10, atol(text));
		else if (IS("deep")) recurse(1000, atol(text));
		else if (IS("tower")) tower(NULL);
		else if (IS("tower-in-thread")) tower_in_thread();
		else if (IS("signal")) interrupted();
		else if (IS("sleeps")) long_sleep(), short_sleep();
		else if (IS("load")) load(text);
		else if (IS("orphan")) in_thread(outlive_main, NULL), pthread_exit(NULL);
		else if (IS("exec-from-thread")) in_thread(become, text), pause();
		else if (IS("reuse-pid")) reuse_pid(text);
		else if (IS("generated")) run_generated(text);
		else if (IS("dump-late")) dump_late();
		else if (IS("again")) fault_in(generated);
		else if (IS("bpf")) run_bpf(text);
		else if (IS("map-much-code")) map_much_code();
		else return 98;
	}
	return 0;
}
