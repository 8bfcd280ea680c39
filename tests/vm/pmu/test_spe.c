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

	packet(unit, 0xb0, (regs->pc & GENMASK(55, 0)) | non_secure | (user_mode(regs) ? 0 : kernel));
	if (config & WITH_CONTEXT)
		packet(unit, 0x64, current->pid);
	packet(unit, 0x49, 0);
	packet(unit, 0x52, count % 2 ? 0x1e : 0x16);
	packet(unit, 0x98, 10 + count % 2);
	packet(unit, 0xb2, (u64)current->pid << 32 | count);
	packet(unit, 0x71, config & TS_ENABLE ? read_sysreg(cntvct_el0) : 0);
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

TEXT_FILE(ts_enable, "config:0");
TEXT_FILE(pa_enable, "config:1");
TEXT_FILE(with_context, "config:8");
TEXT_FILE(jitter, "config:16");
TEXT_FILE(load_filter, "config:33");
TEXT_FILE(store_filter, "config:34");
TEXT_FILE(min_interval, __stringify(MIN_INTERVAL));
TEXT_FILE(cpumask, "0-1");

static struct attribute *formats[] = {
	&dev_attr_ts_enable.attr, &dev_attr_pa_enable.attr, &dev_attr_with_context.attr,
	&dev_attr_jitter.attr, &dev_attr_load_filter.attr, &dev_attr_store_filter.attr, NULL
};
static struct attribute *caps[] = { &dev_attr_min_interval.attr, NULL };
static struct attribute *own[] = { &dev_attr_cpumask.attr, NULL };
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
	int error = perf_pmu_register(&pmu, "arm_spe_0", -1);

	if (!error)
		on_each_cpu(start_timer, NULL, 1);
	return error;
}

module_init(load);
MODULE_DESCRIPTION("A test PMU that writes SPE records");
MODULE_LICENSE("Dual MIT/GPL");
