/*
 * A file system whose every name is one program: stalling PROGRAM GATE MOUNT.
 *
 * While someone has GATE locked, it keeps the daemon's threads waiting, and serves all others.
 */

#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const char *gate;
static int program;

static int is_the_daemon(pid_t thread)
{
	char path[32], name[16] = "";
	int comm;

	snprintf(path, sizeof(path), "/proc/%d/comm", thread);
	comm = open(path, O_RDONLY);
	if (comm < 0)
		return 0;
	if (read(comm, name, sizeof(name) - 1) < 0)
		name[0] = 0;
	close(comm);
	return strncmp(name, "cgperf", strlen("cgperf")) == 0;
}

static void pass_gate(void)
{
	int lock;

	if (!is_the_daemon(fuse_get_context()->pid))
		return;
	lock = open(gate, O_RDONLY);
	flock(lock, LOCK_SH);
	close(lock);
}

static int on_getattr(const char *path, struct stat *facts, struct fuse_file_info *file)
{
	pass_gate();
	if (fstat(program, facts))
		return -errno;
	if (strcmp(path, "/") == 0)
		facts->st_mode = S_IFDIR | 0755;
	return 0;
}

static int on_open_or_flush(const char *path, struct fuse_file_info *file)
{
	pass_gate();
	return 0;
}

static int on_read(const char *path, char *into, size_t size, off_t offset, struct fuse_file_info *file)
{
	ssize_t got = pread(program, into, size, offset);

	return got < 0 ? -errno : got;
}

int main(int count, char **arguments)
{
	static const struct fuse_operations operations = {
		.getattr = on_getattr,
		.open = on_open_or_flush,
		.flush = on_open_or_flush,
		.read = on_read,
	};

	if (count != 4)
		return 2;
	program = open(arguments[1], O_RDONLY);
	gate = arguments[2];
	char *options[] = { arguments[0], "-f", "-o", "max_threads=64,max_idle_threads=64", arguments[3] };
	return fuse_main(5, options, &operations, NULL);
}
