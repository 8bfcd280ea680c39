/* Stacks that are hard to follow. Each step makes exactly PAGES faults. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define PAGE 4096L
#define PAGES 100
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))
#define OWN_FRAME __attribute__((noipa))

static volatile long sink;

OWN_FRAME static void store(char *page) { *(volatile char *)page = 1; }

OWN_FRAME static void fault_in(void (*touch)(char *))
{
	char *memory = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long page = 0; page < PAGES; page++)
		touch(memory + page * PAGE);
	munmap(memory, PAGES * PAGE);
}

/* The fault is several calls deep in the C library. */
OWN_FRAME static void format(char *page) { sink += snprintf(page, PAGE, "%ld", sink); }

/* Most of the buffer is never used, so the kernel's copy of the stack stops short of the caller. */
OWN_FRAME static void under_buffer(void)
{
	volatile char buffer[6 * PAGE];

	buffer[0] = 0;
	fault_in(store);
	sink += buffer[0];
}

OWN_FRAME static void descend(int depth)
{
	depth > 0 ? descend(depth - 1) : fault_in(store);
	sink++;
}

#ifdef __GLIBC__
OWN_FRAME static void in_fiber(void) { descend(0), sink++; }

static void run_fiber(void)
{
	static char stack[16 * PAGE];
	static ucontext_t fiber, resumed;

	memset(stack, 0, sizeof(stack));
	getcontext(&fiber);
	fiber.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
	fiber.uc_link = &resumed;
	makecontext(&fiber, in_fiber, 0);
	swapcontext(&resumed, &fiber);
}
#endif

/* Its table takes a pointer to `store` for its return address. */
void misdescribed(char *page);
__asm__(".text\n.type misdescribed, %function\nmisdescribed: .cfi_startproc\n"
#ifdef __aarch64__
	"mov x9, x30; adr x30, store + 4; strb wzr, [x0]; ret x9\n"
#else
	"lea store + 1(%rip), %rax; push %rax; movb $1, (%rdi); pop %rax; ret\n"
#endif
	".cfi_endproc\n.size misdescribed, . - misdescribed");

/* Each starts a page, so that `moved` has one to itself. */
#define OWN_PAGE __attribute__((section(".text.moving"), aligned(PAGE), used)) OWN_FRAME
OWN_PAGE static void moved(char *page) { *(volatile char *)page = 2; }
OWN_PAGE static void stays(char *page) { *(volatile char *)page = 3; }

/* As programs do to have their code on huge pages. */
OWN_PAGE static void move_code(void)
{
	char *place = (char *)(uintptr_t)moved;
	char *copy = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(copy, place, PAGE);
	CHECK(mmap(place, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == place);
	memcpy(place, copy, PAGE);
	CHECK(mprotect(place, PAGE, PROT_READ | PROT_EXEC) == 0);
	__builtin___clear_cache(place, place + PAGE);
}

int main(int count, char **steps)
{
	setlinebuf(stdout);
	for (int index = 1; index < count; index++) {
#define IS(name) (strcmp(steps[index], name) == 0)
		if (IS("format")) fault_in(format);
		else if (IS("shallow")) descend(5);
		else if (IS("buffer")) under_buffer();
		else if (IS("deep")) descend(200);
#ifdef __GLIBC__
		else if (IS("fiber")) run_fiber();
#endif
		else if (IS("misdescribed")) fault_in(misdescribed);
		else if (IS("moved")) move_code(), fault_in(moved);
		else if (IS("pause")) puts("paused"), getchar();
		else return 98;
	}
	return 0;
}
