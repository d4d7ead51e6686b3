/*
 * take KIND MB [PROCESSES [FILE]]: takes MB in all, as fast as it can, and prints "took" once it has.
 * It keeps that until FILE exists, and then checks what it wrote. KIND is a way of taking memory.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1L << 20)
#define IS(name) (!strcmp(kind, name))
#define MUST(what) ((what) ? (void)0 : (perror(kind), exit(1)))

static const char *kind;

/* Returns the memory if it has written to it. */
static long *take(long bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (IS("populate") ? MAP_POPULATE : 0), ends[2];
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    MUST(memory != MAP_FAILED);
    if (!IS("populate"))
        madvise(memory, bytes, IS("thp") ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    if (IS("mlock"))
        MUST(mlock(memory, bytes) == 0);
    if (IS("read")) /* the kernel touches the pages, within the call */
        MUST(read(open("/dev/zero", O_RDONLY), memory, bytes) == bytes);
    if (IS("shm"))
        MUST(write(open("/dev/shm", O_TMPFILE | O_RDWR, 0600), memory, bytes) == bytes);
    if (IS("fallocate"))
        MUST(fallocate(open("/dev/shm", O_TMPFILE | O_RDWR, 0600), 0, 0, bytes) == 0);
    for (long sent = 0; IS("pipe") && sent < bytes; sent += MIB)
        MUST(!pipe(ends) && fcntl(ends[1], F_SETPIPE_SZ, MIB) > 0 && write(ends[1], memory, MIB) == MIB);
    if (!IS("plain") && !IS("thp") && !IS("populate"))
        return NULL;
    for (long at = 0; at < bytes; at += 4096)
        *(long *)(memory + at) = at;
    return (long *)memory;
}

int main(int argc, char **argv)
{
    int processes = argc > 3 ? atoi(argv[3]) : 1, all_took[2], status, failed = 0;
    long bytes = atol(argv[2]) * MIB / processes;
    char byte;
    kind = argv[1];
    MUST(pipe(all_took) == 0);
    for (int i = 0; i < processes; i++) {
        if (fork())
            continue;
        long *memory = take(bytes);
        close(all_took[1]);
        MUST(read(all_took[0], &byte, 1) == 0);
        while (argc > 4 && access(argv[4], F_OK))
            usleep(200000);
        for (long at = 0; memory && at < bytes; at += 4096)
            MUST(memory[at / sizeof *memory] == at);
        return 0;
    }
    close(all_took[1]);
    /* Like many programs, this one does not retry a wait that a freeze or a stop has ended. */
    int waiter = epoll_create1(0);
    MUST(epoll_ctl(waiter, EPOLL_CTL_ADD, all_took[0], &(struct epoll_event){.events = EPOLLIN}) == 0);
    MUST(epoll_wait(waiter, &(struct epoll_event){0}, 1, -1) == 1 || !getenv("NO_RETRY"));
    MUST(read(all_took[0], &byte, 1) == 0);
    puts("took");
    fflush(stdout);
    while (wait(&status) > 0)
        failed |= status;
    return failed != 0;
}
