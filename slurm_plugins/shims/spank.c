/*
 * slurmfit's SPANK plugin: Slurm's hooks, and the thread that watches a step of a cut job.
 *
 * Where the job can grow, that thread is its guard (growth.c). Otherwise it requeues the job at its
 * first out-of-memory kill. Only a requeue made while the job is still RUNNING is invisible to its
 * dependents, so it is made here, in slurmstepd. No hook ever fails. Unless something goes wrong,
 * slurmctld gets one question a job.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "shim.h"

SPANK_PLUGIN(slurmfit, 1);

#define TERMINAL_VARIABLE "SLURM_SFIT_TERMINAL"
#define DEADLINE_VARIABLE "SLURM_SFIT_DEADLINE"
#define RESTARTS_VARIABLE "SLURM_RESTART_COUNT"
#define MEM_UPDATE_VARIABLE "SLURM_SFIT_MEM_UPDATE"
/* From job_submit.lua: the request of a job that may be cut. Only a hint, as users can set it too. */
#define SIZED_VARIABLE "SLURM_SFIT_SIZED"
/* Time for the requeue's SIGTERM to reach the batch script, before its srun returns to it. */
#define SIGNAL_HEAD_START_S 1
/* The longest that a question to slurmctld may delay the start of a job that is not cut. */
#define START_PATIENCE_S 5
#define LONG_PATIENCE_S 120

static uint32_t job_id, step_id;
static struct facts facts; /* a later step fills in only `cut` */
static pid_t stepd;
static bool is_noted, grows;
static int last_status;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool kill_handled, watching;
static pthread_t watcher;
/* Three eventfds. Each is signalled once. */
static int tasks_forked, tasks_may_start, step_ended;

/*
 * Requeues after a kill. The step is frozen first: a script that has lost a child could write half
 * a result.
 */
static void rescue(enum kill kill)
{
    cgroup_freeze(true);
    if (facts.cut.may_rerun) /* kill now: a requeue's SIGCONT would thaw the step */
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

/* Returns false if the step ended first. */
static bool wait_for(int event, short kind)
{
    struct pollfd either[] = {{event, kind, 0}, {step_ended, POLLIN, 0}};
    while (poll(either, 2, -1) < 0 && errno == EINTR)
        continue;
    return !either[1].revents && !(either[0].revents & POLLNVAL);
}

/*
 * Watches the cgroup's events, since the killed process may be a grandchild, whose death ends no
 * task.
 */
static void watch_for_kills(void)
{
    short kind;
    int kills = cgroup_watch(&kind);
    if (kills >= 0 && facts.cut.may_rerun)
        cgroup_sharpen_limit();
    eventfd_write(tasks_may_start, 1);
    while (kills >= 0 && !handle_any_kill() && wait_for(kills, kind))
        continue;
}

/*
 * Returns whether the script may begin. A job that must grow and cannot is requeued before it does.
 */
static bool settle_cut(void)
{
    enum verdict verdict = growth_begin(job_id, &facts, step_ended);
    grows = verdict == MAY_GROW;
    if (verdict != CANNOT_GROW || !facts.must_grow)
        return verdict != STEP_ENDED;
    if (requeue_if_cut(job_id, KILL_BEFORE_START))
        return false;
    if (limits_open()) { /* the requeue was refused, so raise the limits to the request */
        limits_raise_job(&facts.cut, false);
        limits_raise_step();
    }
    return true;
}

static void *watch(void *unused)
{
    (void)unused;
    if (!wait_for(tasks_forked, POLLIN))
        return NULL;
    if (step_id == SLURM_BATCH_SCRIPT && facts.cut.asked_mb && !settle_cut())
        return NULL;
    if (!grows) {
        watch_for_kills();
        return NULL;
    }
    limits_show();
    limits_raise_step();
    eventfd_write(tasks_may_start, 1);
    growth_guard(&facts.cut, step_ended);
    return NULL;
}

/*
 * The thread is started in the first hook. With SlurmdParameters=contain_spank, later hooks run in
 * short-lived processes. Those share slurmstepd's memory, but their threads and descriptors end
 * with them.
 */
static void start_watcher(void)
{
    tasks_forked = eventfd(0, EFD_CLOEXEC);
    tasks_may_start = eventfd(0, EFD_CLOEXEC);
    step_ended = eventfd(0, EFD_CLOEXEC);
    if (tasks_forked < 0 || tasks_may_start < 0 || step_ended < 0)
        return;
    sigset_t all, before; /* slurmstepd's signals are for its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    watching = pthread_create(&watcher, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Runs `call` in a child, so that the job starts even if it hangs. Returns 0 on a timeout. */
static int call_within(unsigned seconds, int (*call)(spank_t), spank_t spank)
{
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        signal(SIGALRM, SIG_DFL);
        sigprocmask(SIG_SETMASK, &none, NULL);
        alarm(seconds);
        _exit(call(spank));
    }
    int status = 0;
    while (child > 0 && (waitpid(child, &status, WUNTRACED) < 0 ? errno == EINTR : WIFSTOPPED(status)))
        if (WIFSTOPPED(status)) /* the job's user stopped it, so its alarm would never come */
            kill(child, SIGKILL);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

static struct facts *answer; /* shared with the child that asks */

static int ask(spank_t spank)
{
    (void)spank;
    ask_for_facts(job_id, answer);
    return 0;
}

static bool may_be_cut(spank_t spank)
{
    char asked[32], per_node[32] = "", per_cpu[32] = "";
    if (spank_getenv(spank, SIZED_VARIABLE, asked, sizeof asked))
        return false;
    spank_unsetenv(spank, SIZED_VARIABLE);
    spank_getenv(spank, "SLURM_MEM_PER_NODE", per_node, sizeof per_node);
    spank_getenv(spank, "SLURM_MEM_PER_CPU", per_cpu, sizeof per_cpu);
    return strcmp(asked, per_node) && strcmp(asked, per_cpu);
}

/*
 * A job that may be cut waits until slurmctld answers. Otherwise it could be killed at a limit that
 * its owner never chose.
 */
static void ask_slurmctld(spank_t spank)
{
    char text[128];
    time_t began = time(NULL);
    bool must_know = may_be_cut(spank);
    spank_unsetenv(spank, CUT_VARIABLE);
    answer = mmap(0, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answer == MAP_FAILED)
        return;
    call_within(must_know ? LONG_PATIENCE_S : START_PATIENCE_S, ask, spank);
    while (must_know && !answer->are_known) {
        sleep(START_PATIENCE_S);
        call_within(LONG_PATIENCE_S, ask, spank);
    }
    if (!answer->are_known) { /* Any job with GPUs may have been moved. A requeue reads the token. */
        facts.moved = MOVED;
        return;
    }
    facts = *answer;
    facts.delay_s = time(NULL) - began > START_PATIENCE_S ? time(NULL) - began : 0;
    if (facts.cut.asked_mb)
        spank_get_item(spank, S_JOB_ALLOC_MEM, &facts.cut.booked_mb);
    cut_print(text, sizeof text, job_id, &facts.cut);
    spank_setenv(spank, CUT_VARIABLE, text, 1);
}

/* What sbatch has told job_submit.lua is not for the job to see. */
static void forget_sbatch(spank_t spank)
{
    const char *told[] = {CALLED_VARIABLE, INPUT_VARIABLE, DEADLINE_VARIABLE, MEM_UPDATE_VARIABLE, TERMINAL_VARIABLE,
                          "SLURM_SFIT"};
    for (size_t i = 0; i < sizeof told / sizeof *told; i++)
        spank_unsetenv(spank, told[i]);
}

static void init_step(spank_t spank)
{
    char step[16] = "batch", told[128] = "";
    if (step_id == SLURM_BATCH_SCRIPT) {
        forget_sbatch(spank);
        ask_slurmctld(spank);
    } else {
        snprintf(step, sizeof step, "%u", step_id);
        spank_getenv(spank, CUT_VARIABLE, told, sizeof told);
        grows = growth_join(job_id, &facts.cut);
        facts.are_known = grows || cut_parse(told, job_id, &facts.cut);
    }
    request_note_step(spank, &facts.cut);
    if (facts.moved)
        gpu_expect_output();
    if (facts.moved & MOVED_TO_SHARDS)
        gpu_forget_request(spank);
    if (facts.are_known && !facts.cut.asked_mb)
        return;
    slurmd_log_watch(job_id, step);
    start_watcher();
}

/* Slurm's fatal() exits with 1, which must not read as an answer. */
#define ANSWERED 64

static int read_output(spank_t spank)
{
    return ANSWERED + gpu_read_output(spank);
}

/*
 * If the job's output cannot be read, any failure may come from our move, except SIGKILL and
 * SIGTERM.
 */
static void rescue_if_out_of_gpu_memory(spank_t spank)
{
    int status = last_status, sign = call_within(START_PATIENCE_S, read_output, spank) - ANSWERED;
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
    bool failed = status && signal != SIGKILL && signal != SIGTERM;
    if (sign == SIGN_SURE || (failed && (sign != SIGN_NONE || facts.moved & MOVED_UNSEEN)))
        requeue_if_cut(job_id, KILL_GPU);
}

/*
 * Tells job_submit.lua what it cannot see: --deadline, --mem-update, and whether a person reads its
 * advice. If an option is found by mistake, the job is only left uncut.
 */
static void init_sbatch(void)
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

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    notes_configure(argc, argv);
    stage_find_program(argc, argv);
    if (spank_context() == S_CTX_REMOTE) {
        stepd = getpid();
        spank_get_item(spank, S_JOB_ID, &job_id);
        spank_get_item(spank, S_JOB_STEPID, &step_id);
        growth_configure(spank, argc, argv);
        init_step(spank);
        stage_offer_options(spank);
        stage_configure(spank, step_id == SLURM_BATCH_SCRIPT);
        waiting_begin_step(spank, step_id == SLURM_BATCH_SCRIPT, facts.is_updated || !facts.are_known);
    } else if (spank_context() == S_CTX_ALLOCATOR) {
        init_sbatch();
        stage_forget_parent();
        if (!strcmp(program_invocation_short_name, "sbatch")) { /* salloc has no script */
            stage_announce_submission();
            stage_offer_options(spank);
            inputs_begin(argc, argv);
        }
    } else if (spank_context() == S_CTX_SLURMD) {
        notes_mark_slurmd();
    } else if (spank_context() == S_CTX_LOCAL) {
        srun_find_variables();
        stage_announce_step();
    }
    return ESPANK_SUCCESS;
}

/* By now sbatch and srun have read their options, but have not yet copied the environment. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (spank_context() == S_CTX_LOCAL)
        srun_fit_step();
    if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
        waiting_read_options();
    inputs_hand_over();
    return ESPANK_SUCCESS;
}

/* In srun, once its job has started. */
int slurm_spank_local_user_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    waiting_before_launch(spank);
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
    request_keep_rlimit();
    if (watching) /* proctrack/linuxproc signals no process that is named slurmstepd, and this may wait */
        prctl(PR_SET_NAME, "sfit-starting");
    return ESPANK_SUCCESS;
}

/* As root, once the step's cgroup exists and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (!is_noted && step_id != SLURM_EXTERN_CONT)
        notes_begin_step(spank, job_id, stepd);
    is_noted = true;
    if (watching)
        eventfd_write(tasks_forked, 1);
    return ESPANK_SUCCESS;
}

static int print_notice(spank_t spank)
{
    (void)spank;
    print_if_rerun(job_id);
    return 0;
}

/*
 * A job that was requeued before its script began must not count that as a restart, or the script
 * would look for files from an earlier run.
 */
static void tell_of_restarts(spank_t spank, int restarts)
{
    char text[16];
    snprintf(text, sizeof text, "%d", restarts - 1);
    if (!facts.was_given_back)
        call_within(START_PATIENCE_S, print_notice, spank);
    else if (restarts > 1)
        spank_setenv(spank, RESTARTS_VARIABLE, text, 1);
    else
        spank_unsetenv(spank, RESTARTS_VARIABLE);
}

/*
 * As the user, with the job's own stderr. S_SLURM_RESTART_COUNT is always 0, so we read the
 * variable.
 */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    char restarts[16];
    if (watching && !wait_for(tasks_may_start, POLLIN))
        _exit(1);
    if (step_id == SLURM_BATCH_SCRIPT &&
        spank_getenv(spank, RESTARTS_VARIABLE, restarts, sizeof restarts) == ESPANK_SUCCESS)
        tell_of_restarts(spank, atoi(restarts));
    gpu_note_output();
    waiting_in_task(spank);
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
    spank_get_item(spank, S_TASK_EXIT_STATUS, &last_status);
    if (!handle_any_kill() && facts.moved)
        rescue_if_out_of_gpu_memory(spank);
    stage_wait_for_mounters();
    spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
    if (++tasks_ended >= tasks)
        notes_end_step(last_status);
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (watching && eventfd_write(step_ended, 1) == 0)
        pthread_join(watcher, NULL);
    watching = false;
    if (spank_context() == S_CTX_REMOTE)
        growth_end(last_status, step_id == SLURM_BATCH_SCRIPT || step_id == SLURM_EXTERN_CONT);
    inputs_hand_over(); /* after a bad option, the thread must not outlive the plugin */
    waiting_at_exit();
    return ESPANK_SUCCESS;
}
