/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* A sysfs file with fixed contents. */

#define TEXT_FILE(name, text) \
	static ssize_t name##_show(struct device *device, struct device_attribute *file, char *page) \
	{ return sysfs_emit(page, text "\n"); } \
	static DEVICE_ATTR_RO(name)
