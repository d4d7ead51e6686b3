/* Reads and writes small files, such as a cgroup's. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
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

pid_t parent_of(pid_t pid)
{
    char path[32], status[512];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    read_from(AT_FDCWD, path, status, sizeof status);
    const char *after_name = strrchr(status, ')');
    return after_name && sscanf(after_name, ") %*c %d", &pid) == 1 ? pid : 0;
}
