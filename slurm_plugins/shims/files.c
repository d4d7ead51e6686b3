/* Reads and writes small files, such as a cgroup's, and hands open ones to a program. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

bool write_to(int dir, const char *name, const char *format, ...)
{
    int fd = openat(dir, name, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    va_list values;
    va_start(values, format);
    bool written = vdprintf(fd, format, values) > 0;
    va_end(values);
    close(fd);
    return written;
}

void read_from(int dir, const char *name, char *text, size_t size)
{
    int fd = openat(dir, name, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd >= 0 ? read(fd, text, size - 1) : 0;
    text[length > 0 ? length : 0] = '\0';
    if (fd >= 0)
        close(fd);
}

int open_dir(int parent, const char *path)
{
    return openat(parent, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

void execute(char **argv, char **variables, const int *passed, int first, int count)
{
    int parked[count], end = first + count;
    for (int i = 0; i < count; i++)
        parked[i] = fcntl(passed[i], F_DUPFD_CLOEXEC, end);
    for (int i = 0; i < count; i++)
        dup2(parked[i], first + i);
    bool closed = false;
#ifdef SYS_close_range
    closed = syscall(SYS_close_range, end, ~0U, 0) == 0;
#endif
    for (int fd = end; !closed && fd < 65536; fd++)
        close(fd);
    execve(argv[0], argv, variables);
}
