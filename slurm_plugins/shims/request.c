/* Lets the tasks of a cut job see what it asked for: in their environment, and in their rlimit. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

/* The step's memory as Slurm knows it, and as it would be without our cut. */
static uint64_t step_booked_mb, step_asked_mb;

void cut_print(char *text, size_t size, uint32_t job_id, const struct cut *cut)
{
    snprintf(text, size, "%u:%" PRIu64 ":%" PRIu64 ":%" PRIu64 ":%d:%s", job_id, cut->asked_mb,
             cut->given_mb, cut->booked_mb, cut->may_rerun, cut->asked_mb ? cut->per : "none");
}

/* False for text that is not about this job. */
bool cut_parse(const char *text, uint32_t job_id, struct cut *cut)
{
    struct cut found;
    uint32_t about;
    int fields = sscanf(text, "%u:%" SCNu64 ":%" SCNu64 ":%" SCNu64 ":%d:%7[a-z]", &about, &found.asked_mb,
                        &found.given_mb, &found.booked_mb, &found.may_rerun, found.per);
    if (fields != 6 || about != job_id || (found.asked_mb && !(found.given_mb && found.booked_mb)))
        return false;
    *cut = found;
    return true;
}

static uint64_t scaled(uint64_t amount, uint64_t to, uint64_t from)
{
    return (unsigned __int128)amount * to / from;
}

/* An amount that Slurm worked out from the job's booking, as it would be from its request. */
uint64_t cut_undone(const struct cut *cut, uint64_t amount)
{
    return scaled(amount, cut->asked_mb, cut->given_mb);
}

/* The same for an amount that follows from the step's memory. */
uint64_t request_of_step(uint64_t amount)
{
    return step_booked_mb ? scaled(amount, step_asked_mb, step_booked_mb) : amount;
}

static void put_back(spank_t spank, const char *name, uint64_t asked_mb, uint64_t put_mb)
{
    char text[32];
    if (spank_getenv(spank, name, text, sizeof text) || strtoull(text, NULL, 10) != put_mb)
        return;
    snprintf(text, sizeof text, "%" PRIu64, asked_mb);
    spank_setenv(spank, name, text, 1);
}

void request_note_step(spank_t spank, const struct cut *cut)
{
    char text[64] = "";
    uint64_t asked_mb, put_mb;
    spank_getenv(spank, STEP_VARIABLE, text, sizeof text);
    spank_unsetenv(spank, STEP_VARIABLE);
    if (!cut->asked_mb)
        return;
    if (strcmp(cut->per, "gpu")) /* SLURM_MEM_PER_GPU comes from sbatch, so it is not cut */
        put_back(spank, strcmp(cut->per, "cpu") ? "SLURM_MEM_PER_NODE" : "SLURM_MEM_PER_CPU", cut->asked_mb,
                 cut->given_mb);
    spank_get_item(spank, S_STEP_ALLOC_MEM, &step_booked_mb);
    bool is_told = sscanf(text, "%*d:%" SCNu64 ":%" SCNu64, &asked_mb, &put_mb) == 2 && put_mb;
    if (is_told) /* in 26.05, srun exports this option */
        put_back(spank, "SLURM_MEM_PER_GPU", asked_mb, put_mb);
    step_asked_mb = is_told ? scaled(step_booked_mb, asked_mb, put_mb) : cut_undone(cut, step_booked_mb);
}

/* The low half of a 64-bit field of struct seccomp_data. */
#define LOW(field) (offsetof(struct seccomp_data, field) + 4 * (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__))
#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define TEST(how, value, then_skip, else_skip) BPF_JUMP(BPF_JMP | how | BPF_K, value, then_skip, else_skip)
/* An upper bound on the size of the C library's setrlimit() or prlimit(). */
#define FUNCTION_BYTES 256

/*
 * Linux ignores RLIMIT_RSS, but dask and others size themselves by it. Slurm lowers it to the step's
 * memory after our last hook, and nobody but root could raise it again. So we set it now, and a
 * seccomp filter makes Slurm's call do nothing. The filter knows that call by where this process has
 * its C library. After exec that is elsewhere, so the job's own `ulimit -m` works.
 */
void request_keep_rlimit(void)
{
    struct rlimit limit;
    if (!step_asked_mb || getrlimit(RLIMIT_RSS, &limit))
        return;
    if (limit.rlim_max > step_asked_mb << 20)
        limit.rlim_cur = limit.rlim_max = step_asked_mb << 20;
    uint32_t one = (uintptr_t)setrlimit, other = (uintptr_t)prlimit;
    struct sock_filter rules[] = {
        LOAD(offsetof(struct seccomp_data, nr)),
        TEST(BPF_JEQ, SYS_prlimit64, 0, 10),
        LOAD(LOW(args[1])),
        TEST(BPF_JEQ, RLIMIT_RSS, 0, 8),
        LOAD(LOW(args[2])),
        TEST(BPF_JEQ, 0, 6, 0), /* it only reads */
        LOAD(LOW(instruction_pointer)),
        TEST(BPF_JGE, one, 0, 1),
        TEST(BPF_JGE, one + FUNCTION_BYTES, 0, 2),
        TEST(BPF_JGE, other, 0, 2),
        TEST(BPF_JGE, other + FUNCTION_BYTES, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO), /* with an errno of 0, which is success */
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    /* Without the flag, kernels before 5.16 would slow the job with a Spectre mitigation. */
    if (setrlimit(RLIMIT_RSS, &limit) == 0)
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter);
}
