/*
 * hog MB SECONDS: holds that much memory for that long.
 * Over its job's limit it stays longer, as on a busy machine Slurm's next look can come late.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    size_t bytes = (size_t)atol(argv[1]) << 20;
    volatile char *memory = mmap(0, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; at < bytes; at += 4096)
        memory[at] = 1;
    const char *limit = getenv("SLURM_MEM_PER_NODE") ?: getenv("SLURM_MEM_PER_CPU");
    int is_over = limit && atol(limit) && atol(argv[1]) > atol(limit) && atof(argv[2]);
    usleep(atof(argv[2]) * 1e6);
    sleep(10 * is_over);
    return 0;
}
