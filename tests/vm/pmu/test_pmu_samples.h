/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* What the test PMU's samples say of branches and loads. */
#include <linux/uaccess.h>

#define SLOTS 4
#define SLOT_BITS 2
#define ENTRIES 4
#define NOWHERE 0x1000

struct branches {
	u64 stack[2 + 3 * ENTRIES];
	u64 counters[ENTRIES];
};

struct loop {
	u64 start, branch;
};

/* The loop that a short `jne` just after `ip` closes, or else just `ip`. */
static struct loop loop_around(u64 ip)
{
	s8 code[32];

	if (!copy_from_user_nofault(code, (void __user *)ip, sizeof(code)))
		for (int at = 0; at + 1 < sizeof(code); at++)
			if (code[at] == 0x75 && code[at + 1] < -2 && code[at + 1] >= -32)
				return (struct loop){ .start = ip + at + 2 + code[at + 1], .branch = ip + at };
	return (struct loop){ .start = ip, .branch = ip };
}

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

/*
 * An event of the user's code alone gets the turns of the loop that it is in, each with a count of 1
 * for the leader. For any other, every fourth stack is empty. In the rest, entry i has known
 * addresses, and (i + code) % 4 in the slot of each member that asked for one.
 */
static void save_branches(struct perf_sample_data *data, struct perf_event *event, struct branches *branches,
			  const struct pt_regs *regs, u64 tick, bool lies)
{
	struct perf_branch_stack *stack = memset(branches->stack, 0, sizeof(branches->stack));
	const bool is_of_loop = event->attr.exclude_kernel;
	int flagged = 0;

	stack->nr = tick % 4 || is_of_loop ? ENTRIES : 0;
	for (int index = 0; index < ENTRIES; index++) {
		struct perf_branch_entry *entry = &stack->entries[index];

		entry->from = 0x401f1c - 0x100 * index;
		entry->to = 0x402000 - 0x100 * index;
		entry->mispred = index == 1;
		entry->predicted = index != 1;
		entry->cycles = 10 + index;
		flagged = pack(event->group_leader, index, &branches->counters[index]);
		if (is_of_loop) {
			entry->from = loop_around(regs->ip).branch;
			entry->to = lies && index % 2 ? NOWHERE : loop_around(regs->ip).start;
			branches->counters[index] = lies ? 2 : 1;
		}
	}
	perf_sample_save_brstack(data, event, stack, flagged ? branches->counters : NULL);
}

/* A load from L3, of what the running function's first argument points to. */
static void save_load(struct perf_sample_data *data, const struct pt_regs *regs, bool lies)
{
	data->addr = lies ? NOWHERE : regs->di;
	data->weight.full = 70;
	data->data_src.val = PERF_MEM_S(OP, LOAD) | PERF_MEM_S(LVL, HIT) | PERF_MEM_S(LVL, L3) | PERF_MEM_S(LVLNUM, L3);
	data->sample_flags |= PERF_SAMPLE_ADDR | PERF_SAMPLE_WEIGHT_TYPE | PERF_SAMPLE_DATA_SRC;
}
