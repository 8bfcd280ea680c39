/* SPDX-License-Identifier: GPL-2.0-only OR MIT */

/* A sysfs file with fixed contents. */
#define TEXT_FILE(file_name, text) \
	(&(struct perf_pmu_events_attr){ \
		.attr = { .attr = { .name = file_name, .mode = 0444 }, .show = perf_event_sysfs_show }, \
		.event_str = text, \
	}.attr.attr)
