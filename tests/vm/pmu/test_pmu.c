// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * A PMU for a virtual machine that has none. A timer drives it, and the real kernel schedules and
 * throttles its events and lays out their records. It refuses what Intel's driver refuses on
 * Sapphire Rapids. Never load it on a host.
 *
 * The events in `rate_of` count steadily for as long as they run. Any other raw event counts its own
 * code on each tick. An event that samples does so on each tick, whatever its period.
 */
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/sched/clock.h>
#include <asm/irq_regs.h>

#include "text_file.h"
#include "test_pmu_samples.h"

#define MOST_EVENTS 16
#define NEVER_FITS 0xff
#define WIDGETS 0xb0
#define MEM_LOADS 0x01cd
#define MEM_LOADS_AUX 0x8203
#define TOPDOWN_SLOTS 0x0400
#define IS_METRIC(code) (((code) & ~0x300) == 0x8000)

/* These are not exported, so `init` finds them in kallsyms. */
static ulong perf_event_overflow_at, perf_callchain_at;
module_param(perf_event_overflow_at, ulong, 0);
module_param(perf_callchain_at, ulong, 0);

static uint counters = 8, taken, tick_us = 4000;
static ulong precise_ip;
static bool lies;
module_param(counters, uint, 0644);
MODULE_PARM_DESC(counters, "How many there are. A larger group does not open.");
module_param(taken, uint, 0644);
MODULE_PARM_DESC(taken, "How many a watchdog has. A group that needs them opens, and does not run.");
module_param(tick_us, uint, 0644);
module_param(precise_ip, ulong, 0644);
MODULE_PARM_DESC(precise_ip, "Where precise samples say that they were, as if the interrupt had skidded from there.");
module_param(lies, bool, 0644);
MODULE_PARM_DESC(lies, "Makes counts, instructions, branches and addresses wrong.");

struct unit {
	struct hrtimer timer;
	struct perf_event *events[MOST_EVENTS];
	u64 ticks;
};

static DEFINE_PER_CPU(struct unit, units);

static bool is_raw(const struct perf_event *event, u64 code)
{
	return event->attr.type == PERF_TYPE_RAW && event->attr.config == code;
}

static bool is_metric(const struct perf_event *event)
{
	return event->attr.type == PERF_TYPE_RAW && IS_METRIC(event->attr.config);
}

/* Counts in 16 ns. */
static u64 rate_of(const struct perf_event *event)
{
	if (event->attr.type == PERF_TYPE_HARDWARE) {
		switch (event->attr.config) {
		case PERF_COUNT_HW_CPU_CYCLES: return lies ? 1 : 16;
		case PERF_COUNT_HW_BRANCH_INSTRUCTIONS: return 4;
		case PERF_COUNT_HW_BRANCH_MISSES: return 1;
		case PERF_COUNT_HW_CACHE_REFERENCES: return 2;
		case PERF_COUNT_HW_CACHE_MISSES: return 1;
		default: return 0;
		}
	}
	switch (event->attr.config) {
	case WIDGETS: return 16;
	case MEM_LOADS: return 1;
	case MEM_LOADS_AUX: return 16;
	case TOPDOWN_SLOTS: return 64;
	case 0x8000: return 16;
	case 0x8100: return 4;
	case 0x8200: return 12;
	case 0x8300: return lies ? 1 : 32;
	default: return 0;
	}
}

static bool needs_counter(const struct perf_event *event)
{
	return !is_software_event((struct perf_event *)event) && !is_metric(event) && !is_raw(event, TOPDOWN_SLOTS);
}

static void read_event(struct perf_event *event)
{
	const u64 now = local_clock() / 16;

	if (!(event->hw.state & PERF_HES_STOPPED))
		local64_add(rate_of(event) * (now - local64_xchg(&event->hw.prev_count, now)), &event->count);
}

static void start_event(struct perf_event *event, int flags)
{
	local64_set(&event->hw.prev_count, local_clock() / 16);
	event->hw.state = 0;
}

static void stop_event(struct perf_event *event, int flags)
{
	read_event(event);
	event->hw.state = PERF_HES_STOPPED;
}

static void take_sample(struct perf_event *event, u64 tick)
{
	int (*overflow)(struct perf_event *, struct perf_sample_data *, struct pt_regs *) = (void *)perf_event_overflow_at;
	struct perf_callchain_entry *(*callchain)(struct perf_event *, struct pt_regs *) = (void *)perf_callchain_at;
	struct pt_regs regs = *get_irq_regs();
	struct perf_sample_data data;
	struct branches branches;

	if (event->attr.exclude_kernel && !user_mode(&regs))
		return;
	perf_sample_data_init(&data, 0, event->attr.freq ? rate_of(event) * tick_us * NSEC_PER_USEC / 16 : event->hw.last_period);
	if (has_branch_stack(event))
		save_branches(&data, event, &branches, &regs, tick, lies);
	if (is_raw(event, MEM_LOADS))
		save_load(&data, &regs, lies);

	/* As with IBS, the chain and the other registers are the interrupt's. */
	if (event->attr.precise_ip && user_mode(&regs)) {
		if (event->attr.sample_type & PERF_SAMPLE_CALLCHAIN) {
			data.callchain = callchain(event, &regs);
			data.dyn_size += (1 + data.callchain->nr) * sizeof(u64);
			data.sample_flags |= PERF_SAMPLE_CALLCHAIN;
		}
		if (precise_ip)
			regs.ip = precise_ip;
		else if (event->attr.type == PERF_TYPE_HARDWARE && event->attr.config == PERF_COUNT_HW_BRANCH_INSTRUCTIONS)
			regs.ip = lies ? loop_around(regs.ip).start : loop_around(regs.ip).branch;
	}
	if (overflow(event, &data, &regs))
		stop_event(event, 0);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct unit *unit = container_of(timer, struct unit, timer);

	unit->ticks++;
	for (int index = 0; index < MOST_EVENTS; index++)
		if (unit->events[index] && !rate_of(unit->events[index]))
			local64_add(unit->events[index]->attr.config, &unit->events[index]->count);
	for (int index = 0; index < MOST_EVENTS; index++)
		if (unit->events[index] && is_sampling_event(unit->events[index]) && !unit->events[index]->hw.state)
			take_sample(unit->events[index], unit->ticks);
	hrtimer_forward_now(timer, tick_us * NSEC_PER_USEC);
	return HRTIMER_RESTART;
}

static int check_branch_counters(struct perf_event *event)
{
	const u64 not_branches = PERF_SAMPLE_BRANCH_PLM_ALL | PERF_SAMPLE_BRANCH_COUNTERS;
	struct perf_event *leader = event->group_leader;
	u64 word;

	if (!(leader->attr.branch_sample_type & ~not_branches) || event->attr.config > 0xffff ||
	    leader->attr.branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK)
		return -EINVAL;
	return pack(leader, 0, &word) + (event != leader) > SLOTS ? -EINVAL : 0;
}

static int init_event(struct perf_event *event)
{
	struct perf_event *leader = event->group_leader, *member;
	bool has_aux = is_raw(leader, MEM_LOADS_AUX);
	uint needed = needs_counter(event) + (event != leader && needs_counter(leader));

	if (event->attr.type != PERF_TYPE_RAW && (event->attr.type != PERF_TYPE_HARDWARE || !rate_of(event)))
		return -ENOENT;
	list_for_each_entry(member, &leader->sibling_list, sibling_list) {
		needed += needs_counter(member);
		has_aux |= is_raw(member, MEM_LOADS_AUX);
	}

	if (event->attr.precise_ip && !is_sampling_event(event))
		return -EINVAL;
	if (is_metric(event) && (!is_raw(leader, TOPDOWN_SLOTS) || is_sampling_event(leader) || is_sampling_event(event)))
		return -EINVAL;
	if (is_raw(event, MEM_LOADS) && event->attr.sample_type & PERF_SAMPLE_DATA_SRC && !has_aux)
		return -ENODATA;
	if (needed > counters || (is_raw(event, MEM_LOADS) && event->attr.precise_ip == 3))
		return -EINVAL;
	return is_flagged(event) ? check_branch_counters(event) : 0;
}

static int add_event(struct perf_event *event, int flags)
{
	struct unit *unit = this_cpu_ptr(&units);
	uint used = taken;
	int free = -1;

	for (int index = MOST_EVENTS - 1; index >= 0; index--) {
		if (unit->events[index])
			used += needs_counter(unit->events[index]);
		else
			free = index;
	}
	if (free < 0 || is_raw(event, NEVER_FITS) || (needs_counter(event) && used >= counters))
		return -EAGAIN;
	unit->events[free] = event;
	event->hw.idx = free;
	start_event(event, flags);
	return 0;
}

static void remove_event(struct perf_event *event, int flags)
{
	stop_event(event, flags);
	this_cpu_ptr(&units)->events[event->hw.idx] = NULL;
}

static struct attribute *formats[] = {
	TEXT_FILE("event", "config:0-7"),
	TEXT_FILE("umask", "config:8-15"),
	TEXT_FILE("ldlat", "config1:0-15"),
	NULL
};
static struct attribute *caps[] = {
	TEXT_FILE("branches", __stringify(ENTRIES)),
	TEXT_FILE("branch_counter_nr", __stringify(SLOTS)),
	TEXT_FILE("branch_counter_width", __stringify(SLOT_BITS)),
	TEXT_FILE("max_precise", "3"),
	NULL
};
static struct attribute *aliases[] = {
	TEXT_FILE("mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
	TEXT_FILE("mem-loads-aux", "event=0x03,umask=0x82"),
	TEXT_FILE("slots", "event=0x00,umask=0x4"),
	TEXT_FILE("topdown-retiring", "event=0x00,umask=0x80"),
	TEXT_FILE("topdown-bad-spec", "event=0x00,umask=0x81"),
	TEXT_FILE("topdown-fe-bound", "event=0x00,umask=0x82"),
	TEXT_FILE("topdown-be-bound", "event=0x00,umask=0x83"),
	TEXT_FILE("widgets", "event=" __stringify(WIDGETS)),
	TEXT_FILE("widgets.scale", "2.5"),
	TEXT_FILE("widgets.unit", "grams"),
	NULL
};
static const struct attribute_group format_group = { .name = "format", .attrs = formats };
static const struct attribute_group caps_group = { .name = "caps", .attrs = caps };
static const struct attribute_group alias_group = { .name = "events", .attrs = aliases };
static const struct attribute_group *groups[] = { &format_group, &caps_group, &alias_group, NULL };

static struct pmu pmu = {
	.module = THIS_MODULE,
	.task_ctx_nr = perf_hw_context,
	.attr_groups = groups,
	.event_init = init_event,
	.add = add_event,
	.del = remove_event,
	.start = start_event,
	.stop = stop_event,
	.read = read_event,
};

static void start_timer(void *unused)
{
	struct hrtimer *timer = &this_cpu_ptr(&units)->timer;

	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = tick;
	hrtimer_start(timer, tick_us * NSEC_PER_USEC, HRTIMER_MODE_REL_PINNED_HARD);
}

static int __init load(void)
{
	int error = perf_event_overflow_at && perf_callchain_at ? perf_pmu_register(&pmu, "cpu", PERF_TYPE_RAW) : -EINVAL;

	if (!error)
		on_each_cpu(start_timer, NULL, 1);
	return error;
}

module_init(load);
MODULE_DESCRIPTION("A test PMU with scarce counters, precise events and branch counters");
MODULE_LICENSE("Dual MIT/GPL");
