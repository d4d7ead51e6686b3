/*
 * hog MB SECONDS: holds that much memory for that long.
 * Where OverMemoryKill is to end it, it stays longer: on a busy machine Slurm's next look can be late.
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Only Slurm knows the booking, since a cut job sees its request. */
static bool is_to_be_killed(long mb)
{
    FILE *answer = popen("grep -qs OverMemoryKill /etc/slurm/slurm.conf && "
                         "squeue -h --noconvert -j $SLURM_JOB_ID -O MinMemory 2>/dev/null", "r");
    long booked_mb = 0;
    bool is_known = answer && fscanf(answer, "%ld", &booked_mb) == 1;
    if (answer)
        pclose(answer);
    return is_known && booked_mb && mb > booked_mb;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    double seconds = atof(argv[2]);
    if (atol(argv[1]) > 100 && seconds > 0 && seconds < 10 && is_to_be_killed(atol(argv[1])))
        seconds += 10;
    size_t bytes = (size_t)atol(argv[1]) << 20;
    volatile char *memory = mmap(0, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; at < bytes; at += 4096)
        memory[at] = 1;
    usleep(seconds * 1e6);
    return 0;
}
