// SPDX-License-Identifier: GPL-2.0-only OR MIT
/*
 * A PMU with branch counters, for a virtual machine that has none. A timer drives it, and the real
 * kernel lays out its records. It refuses what Intel's driver refuses. Never load it on a host.
 *
 * On each tick an event counts its own code. Every fourth stack is empty. In the others, entry i
 * has known addresses, and (i + code) % 4 in the slot of each member that asked for one.
 */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <asm/irq_regs.h>

#include "text_file.h"

#define TICK_NS (4 * NSEC_PER_MSEC)
#define COUNTERS 8
#define SLOTS 4
#define SLOT_BITS 2
#define ENTRIES 4
#define NEVER_FITS 0xff

struct unit {
	struct hrtimer timer;
	struct perf_event *events[COUNTERS];
	u64 ticks;
};

static DEFINE_PER_CPU(struct unit, units);

static bool is_flagged(const struct perf_event *event)
{
	return event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_COUNTERS;
}

/* Returns how many members are flagged, and their counts for entry `index`. */
static int pack(struct perf_event *leader, int index, u64 *word)
{
	struct perf_event *member;
	int slot = 0;

	*word = 0;
	if (is_flagged(leader))
		*word |= (index + leader->attr.config) % 4 << SLOT_BITS * slot++;
	list_for_each_entry(member, &leader->sibling_list, sibling_list)
		if (is_flagged(member))
			*word |= (index + member->attr.config) % 4 << SLOT_BITS * slot++;
	return slot;
}

static void take_sample(struct perf_event *event, u64 tick)
{
	u64 storage[2 + 3 * ENTRIES] = { 0 }, words[ENTRIES];
	struct perf_branch_stack *stack = (struct perf_branch_stack *)storage;
	struct perf_sample_data data;
	int flagged = 0;

	stack->nr = tick % 4 ? ENTRIES : 0;
	for (int index = 0; index < ENTRIES; index++) {
		stack->entries[index].from = 0x401f1c - 0x100 * index;
		stack->entries[index].to = 0x402000 - 0x100 * index;
		stack->entries[index].mispred = index == 1;
		stack->entries[index].predicted = index != 1;
		stack->entries[index].cycles = 10 + index;
		flagged = pack(event->group_leader, index, &words[index]);
	}
	perf_sample_data_init(&data, 0, event->hw.last_period);
	if (has_branch_stack(event))
		perf_sample_save_brstack(&data, event, stack, flagged ? words : NULL);
	/* perf_event_overflow is not exported. */
	event->overflow_handler(event, &data, get_irq_regs());
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct unit *unit = container_of(timer, struct unit, timer);

	unit->ticks++;
	for (int index = 0; index < COUNTERS; index++)
		if (unit->events[index])
			local64_add(unit->events[index]->attr.config, &unit->events[index]->count);
	for (int index = 0; index < COUNTERS; index++)
		if (unit->events[index] && is_sampling_event(unit->events[index]))
			take_sample(unit->events[index], unit->ticks);
	hrtimer_forward_now(timer, TICK_NS);
	return HRTIMER_RESTART;
}

static int init_event(struct perf_event *event)
{
	const u64 not_branches = PERF_SAMPLE_BRANCH_PLM_ALL | PERF_SAMPLE_BRANCH_COUNTERS;
	struct perf_event *leader = event->group_leader;
	u64 word;

	if (event->attr.type != PERF_TYPE_RAW)
		return -ENOENT;
	if (!is_flagged(event))
		return 0;
	if (!(leader->attr.branch_sample_type & ~not_branches) || event->attr.config > 0xffff ||
	    leader->attr.branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK)
		return -EINVAL;
	return pack(leader, 0, &word) + (event != leader) > SLOTS ? -EINVAL : 0;
}

static int add_event(struct perf_event *event, int flags)
{
	struct unit *unit = this_cpu_ptr(&units);

	for (int index = 0; index < COUNTERS && event->attr.config != NEVER_FITS; index++) {
		if (!unit->events[index]) {
			unit->events[index] = event;
			event->hw.idx = index;
			return 0;
		}
	}
	return -EAGAIN;
}

static void remove_event(struct perf_event *event, int flags)
{
	this_cpu_ptr(&units)->events[event->hw.idx] = NULL;
}

static void start_or_stop(struct perf_event *event, int flags) {}
static void read_event(struct perf_event *event) {}

TEXT_FILE(event, "config:0-7");
TEXT_FILE(branches, __stringify(ENTRIES));
TEXT_FILE(branch_counter_nr, __stringify(SLOTS));
TEXT_FILE(branch_counter_width, __stringify(SLOT_BITS));

static struct attribute *formats[] = { &dev_attr_event.attr, NULL };
static struct attribute *caps[] = {
	&dev_attr_branches.attr, &dev_attr_branch_counter_nr.attr, &dev_attr_branch_counter_width.attr, NULL
};
static const struct attribute_group format_group = { .name = "format", .attrs = formats };
static const struct attribute_group caps_group = { .name = "caps", .attrs = caps };
static const struct attribute_group *groups[] = { &format_group, &caps_group, NULL };

static struct pmu pmu = {
	.module = THIS_MODULE,
	.task_ctx_nr = perf_hw_context,
	.attr_groups = groups,
	.event_init = init_event,
	.add = add_event,
	.del = remove_event,
	.start = start_or_stop,
	.stop = start_or_stop,
	.read = read_event,
};

static void start_timer(void *unused)
{
	struct hrtimer *timer = &this_cpu_ptr(&units)->timer;

	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = tick;
	hrtimer_start(timer, TICK_NS, HRTIMER_MODE_REL_PINNED_HARD);
}

static int __init load(void)
{
	int error = perf_pmu_register(&pmu, "cpu", PERF_TYPE_RAW);

	if (!error)
		on_each_cpu(start_timer, NULL, 1);
	return error;
}

module_init(load);
MODULE_DESCRIPTION("A test PMU with branch counters");
MODULE_LICENSE("Dual MIT/GPL");
