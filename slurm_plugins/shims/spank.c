/*
 * slurmfit's SPANK plugin: requeues a job that we cut, at its first out-of-memory kill, or that we
 * moved, when it runs out of GPU memory. It calls the other files for staging and measuring.
 *
 * Only a requeue made while the job is still RUNNING is invisible to its dependents, so it is made
 * here, in slurmstepd. No hook ever fails. Until there is a kill, slurmctld gets one question a job.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "shim.h"

SPANK_PLUGIN(slurmfit, 1);

#define TERMINAL_VARIABLE "SLURM_SFIT_TERMINAL"
#define TRUNCATES_VARIABLE "SLURM_SFIT_TRUNCATES"
#define DEADLINE_VARIABLE "SLURM_SFIT_DEADLINE"
/* "JOBID:1" or "JOBID:0", from the batch step to the others. A false one harms only its own job. */
#define CUT_VARIABLE "SLURM_SFIT_CUT"
/* Time for the requeue's SIGTERM to reach the batch script, before its srun returns to it. */
#define SIGNAL_HEAD_START_S 1
/* The longest that a question to slurmctld may delay a job's start. */
#define START_PATIENCE_S 5

static uint32_t job_id, step_id;
static enum cut cut;
static int moved; /* of enum move, in the batch step */
static pid_t stepd;
static bool is_noted;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool tasks_started, kill_handled, watching;
static pthread_t watcher;
static sem_t may_arm, armed;
static struct pollfd watched[2];
enum { CGROUP, STOP };

/* A script that has lost a child may write half a result, so it stops before we ask. */
static void rescue(enum kill kill)
{
    cgroup_freeze(true);
    if (cut == CUT_YES) /* now, since a requeue begins with SIGCONT, which thaws */
        cgroup_kill();
    bool requeued = requeue_if_cut(job_id, kill);
    if (requeued)
        cgroup_kill();
    cgroup_freeze(false);
    if (requeued)
        cgroup_wait_until_empty();
    if (requeued && step_id != SLURM_BATCH_SCRIPT)
        sleep(SIGNAL_HEAD_START_S);
}

/* Returns whether this step has dealt with a kill, now or earlier. */
static bool handle_any_kill(void)
{
    pthread_mutex_lock(&lock);
    enum kill kill = kill_handled ? KILL_NONE : cgroup_saw_kill() ? KILL_STEP : slurmd_log_saw_kill();
    if (kill != KILL_NONE) {
        rescue(kill);
        kill_handled = true;
    }
    bool handled = kill_handled;
    pthread_mutex_unlock(&lock);
    return handled;
}

static void wait_for(sem_t *semaphore)
{
    while (sem_wait(semaphore) && errno == EINTR)
        continue;
}

/* The victim may be a grandchild, whose death ends no task. */
static void *watch(void *unused)
{
    (void)unused;
    wait_for(&may_arm);
    if (!tasks_started)
        return NULL;
    watched[CGROUP].fd = cgroup_watch(&watched[CGROUP].events);
    if (watched[CGROUP].fd >= 0 && cut == CUT_YES)
        cgroup_sharpen_limit();
    sem_post(&armed);
    while (watched[CGROUP].fd >= 0 && !handle_any_kill()) {
        if (poll(watched, 2, -1) < 0 && errno != EINTR)
            break;
        if (watched[STOP].revents || watched[CGROUP].revents & POLLNVAL)
            break;
    }
    return NULL;
}

/*
 * Long before it is needed. With SlurmdParameters=contain_spank, later hooks run in short-lived
 * processes that share slurmstepd's memory, but take their threads and descriptors with them.
 */
static void start_watcher(void)
{
    watched[STOP] = (struct pollfd){.fd = eventfd(0, EFD_CLOEXEC), .events = POLLIN};
    if (watched[STOP].fd < 0 || sem_init(&may_arm, 0, 0) || sem_init(&armed, 0, 0))
        return;
    sigset_t all, before; /* slurmstepd's signals are for its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    watching = pthread_create(&watcher, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* In a child, so that the job starts whatever becomes of the call. Gives 0 if it did not end. */
static int call_briefly(int (*call)(spank_t), spank_t spank)
{
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        signal(SIGALRM, SIG_DFL);
        sigprocmask(SIG_SETMASK, &none, NULL);
        alarm(START_PATIENCE_S);
        _exit(call(spank));
    }
    int status = 0;
    while (child > 0 && (waitpid(child, &status, WUNTRACED) < 0 ? errno == EINTR : WIFSTOPPED(status)))
        if (WIFSTOPPED(status)) /* by the user whose rights it took, so its alarm would never come */
            kill(child, SIGKILL);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

/* Slurm's fatal() exits with 1, which must not read as an answer. */
#define ANSWERED 64

static int ask(spank_t spank)
{
    (void)spank;
    return ANSWERED + ask_what_we_did(job_id);
}

static enum cut find_if_cut(spank_t spank)
{
    char yes[16], no[16], told[16] = "";
    snprintf(yes, sizeof yes, "%u:1", job_id);
    snprintf(no, sizeof no, "%u:0", job_id);
    if (step_id != SLURM_BATCH_SCRIPT) {
        spank_getenv(spank, CUT_VARIABLE, told, sizeof told);
        return !strcmp(told, yes) ? CUT_YES : !strcmp(told, no) ? CUT_NO : CUT_UNKNOWN;
    }
    int did = call_briefly(ask, spank) - ANSWERED, answer = did < 0 ? CUT_UNKNOWN : did % MOVED;
    /* With no answer, any job with GPUs may have been moved. The token is read before a requeue. */
    moved = did >= 0 ? did - answer : MOVED;
    if (answer != CUT_YES && answer != CUT_NO)
        return CUT_UNKNOWN;
    spank_setenv(spank, CUT_VARIABLE, answer == CUT_YES ? yes : no, 1);
    return answer;
}

static void init_step(spank_t spank)
{
    char step[16] = "batch";
    cut = find_if_cut(spank);
    if (moved)
        gpu_expect_output();
    if (moved & MOVED_TO_SHARDS)
        gpu_forget_request(spank);
    if (cut == CUT_NO)
        return;
    if (step_id != SLURM_BATCH_SCRIPT)
        snprintf(step, sizeof step, "%u", step_id);
    slurmd_log_watch(job_id, step);
    start_watcher();
}

static int read_output(spank_t spank)
{
    return ANSWERED + gpu_read_output(spank);
}

/* Where the job's errors cannot be read, any failure may be our doing. SIGKILL and SIGTERM are not. */
static void rescue_if_out_of_gpu_memory(spank_t spank)
{
    int status = 0, sign = call_briefly(read_output, spank) - ANSWERED;
    spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
    bool failed = status && signal != SIGKILL && signal != SIGTERM;
    if (sign == SIGN_SURE || (failed && (sign != SIGN_NONE || moved & MOVED_UNSEEN)))
        requeue_if_cut(job_id, KILL_GPU);
}

/*
 * What job_submit.lua cannot see: --deadline, --open-mode from 24.11, and who reads its advice.
 * A false alarm only costs a saving.
 */
static void init_sbatch(void)
{
    setenv(DEADLINE_VARIABLE, has_option("--deadline", "--dea", "") ? "1" : "0", 1);
    if (!strncasecmp(getenv("SBATCH_OPEN_MODE") ?: "", "t", 1) || has_option("--open-mode", "--op", "t"))
        setenv(TRUNCATES_VARIABLE, "1", 1);
    else
        unsetenv(TRUNCATES_VARIABLE);
    /* Advice is for people. Programs parse sbatch's output, stderr included, for the job id. */
    if (isatty(STDOUT_FILENO) && isatty(STDERR_FILENO))
        setenv(TERMINAL_VARIABLE, "1", 1);
    else
        unsetenv(TERMINAL_VARIABLE);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    notes_configure(argc, argv);
    if (spank_context() == S_CTX_REMOTE) {
        stepd = getpid();
        spank_get_item(spank, S_JOB_ID, &job_id);
        spank_get_item(spank, S_JOB_STEPID, &step_id);
        init_step(spank);
        stage_offer_options(spank);
        stage_configure(spank, step_id == SLURM_BATCH_SCRIPT, argc, argv);
    } else if (spank_context() == S_CTX_ALLOCATOR) {
        init_sbatch();
        stage_forget_parent();
        if (!strcmp(program_invocation_short_name, "sbatch")) { /* salloc has no script */
            stage_offer_options(spank);
            inputs_begin(argc, argv);
        }
    } else if (spank_context() == S_CTX_SLURMD) {
        notes_mark_slurmd();
    } else if (spank_context() == S_CTX_LOCAL) {
        stage_note_directory();
    }
    return ESPANK_SUCCESS;
}

/* sbatch has read its options and the script meanwhile, and has yet to take the environment. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    inputs_note_size();
    return ESPANK_SUCCESS;
}

/* In the job's working directory, which a job container may later take us out of. */
int slurm_spank_user_init(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    stage_note_workdir();
    return ESPANK_SUCCESS;
}

/* As root, in each task's own process. */
int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (step_id != SLURM_EXTERN_CONT)
        stage_prepare_task(spank);
    return ESPANK_SUCCESS;
}

/* As root, once the step's cgroup exists and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (!is_noted && step_id != SLURM_EXTERN_CONT)
        notes_begin_step(spank, job_id, stepd);
    is_noted = true;
    if (watching && !tasks_started) {
        tasks_started = true;
        sem_post(&may_arm);
        wait_for(&armed);
    }
    return ESPANK_SUCCESS;
}

static int print_notice(spank_t spank)
{
    (void)spank;
    print_if_rerun(job_id);
    return 0;
}

/* As the user, with the job's own stderr. S_SLURM_RESTART_COUNT is always 0, so the variable tells. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    char restarts[16];
    if (step_id == SLURM_BATCH_SCRIPT &&
        spank_getenv(spank, "SLURM_RESTART_COUNT", restarts, sizeof restarts) == ESPANK_SUCCESS)
        call_briefly(print_notice, spank);
    gpu_note_output();
    if (step_id != SLURM_EXTERN_CONT)
        stage_start_task(spank);
    return ESPANK_SUCCESS;
}

/* The exit is not reported until this returns, so the job is still RUNNING. */
int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    static uint32_t tasks_ended;
    uint32_t tasks = 1;
    if (!handle_any_kill() && moved)
        rescue_if_out_of_gpu_memory(spank);
    stage_wait_for_mounters();
    spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
    if (++tasks_ended >= tasks)
        notes_end_step();
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (watching && sem_post(&may_arm) == 0 && eventfd_write(watched[STOP].fd, 1) == 0)
        pthread_join(watcher, NULL);
    watching = false;
    inputs_note_size(); /* after a bad option, the thread must not outlive the plugin */
    return ESPANK_SUCCESS;
}
