// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * An SPE PMU for an arm64 virtual machine, which has none. Never load it on a host.
 *
 * Like the real driver it publishes its bytes only at the watermark or when it is stopped, and
 * stops when its ring is full. Each millisecond it writes 2^20 / period loads. A load's address
 * says whose it is: the thread's id, then how many loads that thread has had before.
 */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/slab.h>
#include <asm/irq_regs.h>

#include "text_file.h"

#define MIN_INTERVAL 1024
#define LONGEST_RECORD 64
#define THREADS 4096
#define TS_ENABLE BIT(0)
#define WITH_CONTEXT BIT(8)

/* It is not exported, so `init` finds it in kallsyms. */
static ulong update_sched_clock_at;
module_param(update_sched_clock_at, ulong, 0);

static bool moves_epoch, true_addresses;
static uint absurd_every;
module_param(moves_epoch, bool, 0644);
MODULE_PARM_DESC(moves_epoch, "Renews sched_clock's epoch on each tick, as the kernel does once an hour.");
module_param(absurd_every, uint, 0644);
MODULE_PARM_DESC(absurd_every, "One record in this many has a timestamp that is months ahead.");
module_param(true_addresses, bool, 0644);
MODULE_PARM_DESC(true_addresses, "Loads are of what the running function's first argument points to.");

struct buffer {
	u64 size;
	u8 *pages[];
};

struct unit {
	struct hrtimer timer;
	struct perf_event *event;
	struct perf_output_handle handle;
	struct buffer *buffer;
	u64 written;
};

static DEFINE_PER_CPU(struct unit, units);
static u32 loads[THREADS];

static void begin(struct unit *unit)
{
	unit->buffer = perf_aux_output_begin(&unit->handle, unit->event);
	unit->written = 0;
}

static void end(struct unit *unit, u64 flags)
{
	unit->buffer = NULL;
	perf_aux_output_flag(&unit->handle, flags);
	perf_aux_output_end(&unit->handle, unit->written);
}

static void packet(struct unit *unit, u8 header, u64 payload)
{
	for (int index = 0; index <= 1 << (header >> 4 & 3); index++) {
		u64 at = (unit->handle.head + unit->written++) % unit->buffer->size;

		unit->buffer->pages[at / PAGE_SIZE][at % PAGE_SIZE] = index ? payload >> 8 * (index - 1) : header;
	}
}

static void write_load(struct unit *unit, const struct pt_regs *regs)
{
	const u64 config = unit->event->attr.config, non_secure = BIT(63), kernel = BIT(61);
	const u32 count = loads[current->pid % THREADS]++;
	const u64 error = absurd_every && count % absurd_every == 0 ? BIT(50) : 0;

	packet(unit, 0xb0, (regs->pc & GENMASK(55, 0)) | non_secure | (user_mode(regs) ? 0 : kernel));
	if (config & WITH_CONTEXT)
		packet(unit, 0x64, current->pid);
	packet(unit, 0x49, 0);
	packet(unit, 0x52, count % 2 ? 0x1e : 0x16);
	packet(unit, 0x98, 10 + count % 2);
	packet(unit, 0xb2, true_addresses ? regs->regs[0] : (u64)current->pid << 32 | count);
	packet(unit, 0x71, config & TS_ENABLE ? read_sysreg(cntvct_el0) + error : 0);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct unit *unit = container_of(timer, struct unit, timer);
	u64 left = unit->buffer ? SZ_1M / unit->event->attr.sample_period : 0;

	for (; left > 0 && unit->buffer; left--) {
		if (unit->written + LONGEST_RECORD > unit->handle.size) {
			end(unit, PERF_AUX_FLAG_TRUNCATED);
			break;
		}
		write_load(unit, get_irq_regs());
		if (unit->handle.head + unit->written >= unit->handle.wakeup) {
			end(unit, 0);
			begin(unit);
		}
	}
	if (moves_epoch && smp_processor_id() == 0)
		((void (*)(void))update_sched_clock_at)();
	if (moves_epoch && unit->buffer)
		perf_event_update_userpage(unit->event);
	hrtimer_forward_now(timer, NSEC_PER_MSEC);
	return HRTIMER_RESTART;
}

static int init_event(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	if (event->attr.exclude_idle)
		return -EOPNOTSUPP;
	return event->attr.freq || event->attr.sample_period < MIN_INTERVAL ? -EINVAL : 0;
}

static void start_event(struct perf_event *event, int flags)
{
	begin(this_cpu_ptr(&units));
}

static void stop_event(struct perf_event *event, int flags)
{
	if (this_cpu_ptr(&units)->buffer)
		end(this_cpu_ptr(&units), 0);
}

static int add_event(struct perf_event *event, int flags)
{
	this_cpu_ptr(&units)->event = event;
	start_event(event, flags);
	return 0;
}

static void read_event(struct perf_event *event) {}

static void *set_up_buffer(struct perf_event *event, void **pages, int count, bool overwrites)
{
	struct buffer *buffer = count < 2 ? NULL : kzalloc(struct_size(buffer, pages, count), GFP_KERNEL);

	if (buffer) {
		buffer->size = count * PAGE_SIZE;
		memcpy(buffer->pages, pages, count * sizeof(*pages));
	}
	return buffer;
}

static void free_buffer(void *buffer)
{
	kfree(buffer);
}

static struct attribute *formats[] = {
	TEXT_FILE("ts_enable", "config:0"),
	TEXT_FILE("pa_enable", "config:1"),
	TEXT_FILE("with_context", "config:8"),
	TEXT_FILE("jitter", "config:16"),
	TEXT_FILE("load_filter", "config:33"),
	TEXT_FILE("store_filter", "config:34"),
	NULL
};
static struct attribute *caps[] = { TEXT_FILE("min_interval", __stringify(MIN_INTERVAL)), NULL };
static struct attribute *own[] = { TEXT_FILE("cpumask", "0-1"), NULL };
static const struct attribute_group format_group = { .name = "format", .attrs = formats };
static const struct attribute_group caps_group = { .name = "caps", .attrs = caps };
static const struct attribute_group own_group = { .attrs = own };
static const struct attribute_group *groups[] = { &format_group, &caps_group, &own_group, NULL };

static struct pmu pmu = {
	.module = THIS_MODULE,
	.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
	.task_ctx_nr = perf_sw_context,
	.attr_groups = groups,
	.event_init = init_event,
	.add = add_event,
	.del = stop_event,
	.start = start_event,
	.stop = stop_event,
	.read = read_event,
	.setup_aux = set_up_buffer,
	.free_aux = free_buffer,
};

static void start_timer(void *unused)
{
	struct hrtimer *timer = &this_cpu_ptr(&units)->timer;

	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = tick;
	hrtimer_start(timer, NSEC_PER_MSEC, HRTIMER_MODE_REL_PINNED_HARD);
}

static int __init load(void)
{
	int error = update_sched_clock_at ? perf_pmu_register(&pmu, "arm_spe_0", -1) : -EINVAL;

	if (!error)
		on_each_cpu(start_timer, NULL, 1);
	return error;
}

module_init(load);
MODULE_DESCRIPTION("A test PMU that writes SPE records");
MODULE_LICENSE("Dual MIT/GPL");
