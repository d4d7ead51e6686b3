/*
 * Tells job_submit.lua what it cannot see: --deadline, --mem-update, and whether a person reads its
 * advice. If an option is found by mistake, the job is only left uncut.
 */
#define _GNU_SOURCE
#include <stdlib.h>
#include <unistd.h>

#include "shim.h"

#define TERMINAL_VARIABLE "SLURM_SFIT_TERMINAL"
#define DEADLINE_VARIABLE "SLURM_SFIT_DEADLINE"
#define MEM_UPDATE_VARIABLE "SLURM_SFIT_MEM_UPDATE"

void sbatch_tell_hook(void)
{
    setenv(DEADLINE_VARIABLE, has_option("--deadline", "--dea", "") ? "1" : "0", 1);
    if (getenv("SBATCH_MEM_UPDATE") || has_option("--mem-update", "--mem-u", ""))
        setenv(MEM_UPDATE_VARIABLE, "1", 1);
    else
        unsetenv(MEM_UPDATE_VARIABLE);
    if (getenv("SFIT")) /* --export=NONE passes on only the variables that start with SLURM_ */
        setenv("SLURM_SFIT", getenv("SFIT"), 1);
    else
        unsetenv("SLURM_SFIT");
    /* Advice is for people. Programs parse sbatch's output, stderr included, for the job id. */
    setenv(TERMINAL_VARIABLE, isatty(STDOUT_FILENO) && isatty(STDERR_FILENO) ? "1" : "0", 1);
}

/* What sbatch has told job_submit.lua is not for the job to see. */
void sbatch_forget(spank_t spank)
{
    const char *told[] = {CALLED_VARIABLE, INPUT_VARIABLE, DEADLINE_VARIABLE, MEM_UPDATE_VARIABLE, TERMINAL_VARIABLE,
                          "SLURM_SFIT"};
    for (size_t i = 0; i < COUNT(told); i++)
        spank_unsetenv(spank, told[i]);
}
