/*
 * The same few calls for many files, in threads that share no GIL. See bulk.py.
 *
 * It only ever reports success. Whatever it could not do, Python does again and explains.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MOST_THREADS 64
#define STACK_BYTES (128 << 10)

struct small_file {
    int64_t size, mode, gid, mtime_s, mtime_ns;
};

struct batch {
    bool (*work)(const struct batch *batch, int index);
    const char **paths;
    bool *done;
    int count, top, local, flags;
    void *records;
    atomic_int next;
};

static void *take_turns(void *shared)
{
    struct batch *batch = shared;
    for (int index; (index = batch->next++) < batch->count;)
        batch->done[index] = batch->work(batch, index);
    return NULL;
}

static void run(struct batch *batch, int threads)
{
    pthread_t helpers[MOST_THREADS];
    pthread_attr_t small_stack;
    sigset_t all, before; /* signals are for Python's threads */
    int started = 0;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (started + 1 < threads && started + 1 < batch->count && started < MOST_THREADS &&
           pthread_create(&helpers[started], &small_stack, take_turns, batch) == 0)
        started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&small_stack);
    take_turns(batch);
    while (started)
        pthread_join(helpers[--started], NULL);
}

static bool look(const struct batch *batch, int index)
{
    struct statx *answer = (struct statx *)batch->records + index;
    return statx(batch->top, batch->paths[index], batch->flags, STATX_BASIC_STATS | STATX_BTIME,
                 answer) == 0;
}

/* Whether its NFS 4 ACL may say more than its mode does. A name such as OWNER@ ends with the @. */
static bool may_have_nfs4_acl(int file)
{
    uint32_t words[256];
    ssize_t length = fgetxattr(file, "system.nfs4_acl", words, sizeof words);
    for (size_t at = 1, count = length < 0 ? 0 : length / 4; at + 4 <= count;) {
        size_t name_bytes = ntohl(words[at + 3]);
        const char *name = (const char *)(words + at + 4);
        if (!name_bytes || name_bytes > 4 * (count - at - 4) || name[name_bytes - 1] != '@')
            return true;
        at += 4 + (name_bytes + 3) / 4;
    }
    return length < 0 && errno == ERANGE;
}

/* Those that attributes.py carries, or refuses. */
static bool has_attributes(int file)
{
    char names[1024];
    ssize_t length = flistxattr(file, names, sizeof names);
    for (ssize_t at = 0; at < length; at += strlen(names + at) + 1)
        if (!strncmp(names + at, "user.", 5) || !strncmp(names + at, "system.posix_acl", 16) ||
            (!strcmp(names + at, "system.nfs4_acl") && may_have_nfs4_acl(file)))
            return true;
    return length < 0 && errno == ERANGE;
}

/* False also if the file is no longer the size that it was listed with, or has attributes. */
static bool read_whole(int top, const char *path, char *content, int64_t size)
{
    int source = openat(top, path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (source < 0)
        return false;
    bool is_whole = read(source, content, size + 1) == size && !has_attributes(source);
    close(source);
    return is_whole;
}

static bool write_whole(int top, const char *path, const char *content, const struct small_file *file)
{
    int target = openat(top, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (target < 0)
        return false;
    struct timespec times[] = {{.tv_nsec = UTIME_NOW}, {file->mtime_s, file->mtime_ns}};
    bool has_group = file->gid < 0 || fchown(target, -1, file->gid) == 0 || errno == EPERM ||
                     errno == EINVAL; /* one that is not ours to give */
    bool is_whole = has_group && write(target, content, file->size) == file->size &&
                    fchmod(target, file->mode) == 0 && futimens(target, times) == 0;
    if (close(target) == 0 && is_whole)
        return true;
    unlinkat(top, path, 0);
    return false;
}

static bool copy(const struct batch *batch, int index)
{
    const struct small_file *file = (struct small_file *)batch->records + index;
    const char *path = batch->paths[index];
    char *content = malloc(file->size + 1);
    bool copied = content && read_whole(batch->top, path, content, file->size) &&
                  write_whole(batch->local, path, content, file);
    free(content);
    return copied;
}

void look_at_all(const char **paths, bool *done, int count, int threads, struct statx *answers,
                 int top, int flags)
{
    run(&(struct batch){look, paths, done, count, top, -1, flags, answers, 0}, threads);
}

void copy_all(const char **paths, bool *done, int count, int threads, struct small_file *files,
              int shared, int local)
{
    run(&(struct batch){copy, paths, done, count, shared, local, 0, files, 0}, threads);
}
