/*
 * In sbatch, as its user: a thread adds up the sizes of the job's inputs, and reads the files that it
 * calls. Both reach job_submit.lua in the job's environment.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "reading.h"
#include "shim.h"

/* A busy or hung file system delays sbatch by no more than this. Nothing is known then. */
#ifndef PATIENCE_MS
#define PATIENCE_MS 250
#endif
#define SCRIPT_BYTES 65536
#define NO_LETTER "-\n"
#define MOST_TASKS 1000
#define STACK_BYTES (1 << 20)
/* In slurm.conf's PrEpParameters, once `sfit install` has seen that slurmctld runs our hook. */
#define CALLED_MARK "slurmfit_called"

extern slurm_conf_t slurm_conf __attribute__((weak)); /* as sbatch has read it */

static char line[SCRIPT_BYTES], script[SCRIPT_BYTES + 1], submit_directory[PATH_MAX];
static const char *words[MOST_WORDS + 1], *const *arguments = words + MOST_WORDS;
static const char *script_path, *tasks;
static int option_count;
/* "MOST", and for an array " TASK:BYTES" for each task. */
static char sizes[24 + MOST_TASKS * 32];
static bool counts_inputs = true, is_reading;
static struct timespec began;
static pthread_t reader;

static struct timespec after_ms(long ms)
{
    long ns = began.tv_nsec + ms % 1000 * 1000000;
    return (struct timespec){began.tv_sec + ms / 1000 + ns / 1000000000, ns % 1000000000};
}

static bool has_time_for_a_task(void)
{
    struct timespec now, limit = after_ms(PATIENCE_MS / 2);
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec < limit.tv_sec || (now.tv_sec == limit.tv_sec && now.tv_nsec < limit.tv_nsec);
}

static bool read_script(int fd)
{
    ssize_t length = pread(fd, script, SCRIPT_BYTES, 0); /* which leaves a pipe's text to sbatch */
    script[length > 0 ? length : 0] = '\0';
    return !strncmp(script, "#!", 2);
}

static bool is_the_script(const char *word, const char *before)
{
    if (*word == '-' || is_among(before, " -o -e -i -J --output --error --input --job-name --export-file "))
        return false;
    struct stat status; /* not look_at(): a script may be installed anywhere */
    int fd = stat(word, &status) || !S_ISREG(status.st_mode) ? -1 : open(word, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_it = fd >= 0 && read_script(fd);
    if (fd >= 0)
        close(fd);
    return is_it;
}

static const char *value_for(const char *word, const char *before, const char *option, const char *letter)
{
    size_t length = strlen(option);
    if (!strcmp(before, option) || !strcmp(before, letter))
        return word;
    if (!strncmp(word, letter, 2) && word[2])
        return word + 2;
    return !strncmp(word, option, length) && word[length] == '=' ? word + length + 1 : NULL;
}

/* sbatch's own options come first, then the script, and then its arguments. */
static bool find_script(void)
{
    const char *wrapped = NULL;
    for (const char *before = "", *word; (word = words[option_count]); before = word, option_count++) {
        wrapped = value_for(word, before, "--wrap", NO_LETTER) ?: wrapped;
        if (!wrapped && is_the_script(word, before)) {
            script_path = word;
            arguments = words + option_count;
            return true;
        }
    }
    return wrapped ? strcpy(script, wrapped) != NULL : read_script(STDIN_FILENO);
}

/* --clusters, also shortened, or -M, also after other letters as in -QM. */
static bool names_clusters(const char *word)
{
    if (!strncmp(word, "--", 2))
        return !strncmp(word, "--clu", 5) && strncmp(word, "--cluster-", 10);
    return *word == '-' && word[1 + strspn(word + 1, "HOQWsv")] == 'M';
}

static void take_option(const char *word, const char *before, const char **input)
{
    const char *value;
    if ((value = value_for(word, before, "--chdir", "-D")))
        directory = submit_directory, change_directory(value);
    tasks = value_for(word, before, "--array", "-a") ?: tasks;
    sends_called &= !names_clusters(word); /* another cluster may have no hook */
    *input = value_for(word, before, "--input", "-i") ?: *input;
    value = value_for(word, before, "--export", NO_LETTER) ?: "";
    for (size_t length; *value; value += length + (value[length] == ',')) {
        size_t name = name_length(value);
        if ((length = strcspn(value, ",")) > name)
            define(copy(value, name), copy(value + name + 1, length - name - 1));
    }
}

static void take_choice(const char *choice)
{
    choice += strspn(choice, " \t=");
    if (!strncasecmp(choice, "off", 3) || !strncasecmp(choice, "script-only", 11))
        sends_called = false;
}

/* The #SBATCH lines, and then the command line, which overrules them. Returns --input. */
static const char *take_options(void)
{
    const char *input = NULL;
    for (const char *at = script; *(at += strspn(at, BLANKS)); at = strchrnul(at, '\n')) {
        if (*at == '#' && !strncasecmp(at + 1 + strspn(at + 1, " \t"), "SFIT", 4))
            take_choice(at + 5 + strspn(at + 1, " \t"));
        if (strncmp(at, "#SBATCH", 7))
            continue;
        const char *rest = copy(at + 7, strcspn(at + 7, "#\n")), *before = "", *word;
        for (; *(rest += strspn(rest, BLANKS ";|&()<>")); before = word)
            take_option(word = next_word(&rest), before, &input);
    }
    for (int i = 0; i < option_count; i++)
        take_option(words[i], i ? words[i - 1] : "", &input);
    take_choice(value_of("SFIT") ?: "");
    return input;
}

/* Goes through the job as one task of its array would. Returns the size of its inputs. */
static long long go_through(const char *task)
{
    words_begin_pass();
    paths_begin_pass(false);
    directory = submit_directory;
    struct file *own = script_path ? look_at(located(script_path)) : NULL;
    if (own) /* it is neither an input nor a called file */
        own->is_written = true, own->size = 0;
    define(TASK_VARIABLE, task);
    define("SLURM_JOB_ID", UNKNOWN);
    define("SLURM_SUBMIT_DIR", submit_directory);
    const char *input = take_options();
    notice_words((const char *[]){input, NULL});
    /* Nextflow's wrapper names the task's script before it puts the pipeline's own on the PATH. */
    for (int times = strstr(script, "nxf_main") ? 2 : 1; times--;)
        run_script(script, script_path ? arguments : (const char *[]){UNKNOWN, NULL});
    for (const char *const *word = arguments + (script_path != NULL); *word; word++)
        if (!strpbrk(*word, "./=") && !is_among(word[-1], " -o -e "))
            count_input(*word);
    notice_words(arguments + (script_path != NULL));
    return input_bytes;
}

/* Returns the most of any task. `guess` stands for those that we do not reach. All have `shared` too. */
static long long go_through_tasks(const char *range, long long guess, long long shared, char *list)
{
    long long most = 0, least = LLONG_MAX;
    char *end = list;
    for (int count = 0; isdigit((unsigned char)*range); range += *range == ',') {
        long first = strtol(range, (char **)&range, 10), last = first, step = 1;
        if (*range == '-')
            last = strtol(range + 1, (char **)&range, 10);
        if (*range == ':')
            step = strtol(range + 1, (char **)&range, 10);
        for (long id = first; id <= last && last < INT_MAX && step > 0 && step < INT_MAX; id += step) {
            char task[24];
            snprintf(task, sizeof task, "%ld", id);
            long long size = go_through(task) + shared;
            if (count++ == MOST_TASKS || paths_are_used_up() || !has_time_for_a_task())
                return most > guess ? most : guess;
            end += sprintf(end, " %ld:%lld", id, size);
            most = size > most ? size : most;
            least = size < least ? size : least;
        }
    }
    if (least >= most) /* they have the same inputs, or we cannot tell which is whose */
        *list = '\0';
    return most > shared ? most : guess;
}

static void *read_job(void *unused)
{
    static char range[PATH_MAX], list[sizeof sizes - 24];
    if (!getcwd(submit_directory, sizeof submit_directory) || !find_script())
        return unused;
    long long own = go_through(UNKNOWN), shared;
    snprintf(range, sizeof range, "%s", tasks ?: value_of("SBATCH_ARRAY_INX") ?: "");
    paths_begin_pass(true);
    follow_called();
    own += shared = input_bytes;
    if (uses_task_id)
        own = go_through_tasks(range, own, shared, list);
    follow_called();
    if (own)
        snprintf(sizes, sizeof sizes, "%lld%s", own, list);
    return unused;
}

/* sbatch may unload the plugin while the thread still waits for a file system. */
static void abandon(pthread_t thread)
{
    Dl_info plugin;
    is_abandoned = true;
    if (dladdr(line, &plugin))
        dlopen(plugin.dli_fname, RTLD_NOW | RTLD_NODELETE);
    pthread_detach(thread);
}

void inputs_begin(int argc, char **argv)
{
    static char stack[STACK_BYTES] __attribute__((aligned(64)));
    setenv(INPUT_VARIABLE, "", 1);
    /* With no hook to take the text out again, Slurm would save it with the job. */
    sends_called = &slurm_conf && strstr(slurm_conf.prep_params ?: "", CALLED_MARK) &&
                   strstr(slurm_conf.job_submit_plugins ?: "", "lua") && !getenv("SLURM_CLUSTERS") &&
                   !getenv("SBATCH_CLUSTERS");
    take_choice(getenv("SFIT") ?: ""); /* the thread sees only the start of a large environment */
    for (int i = 0; i < argc; i++) {
        counts_inputs &= strcmp(argv[i], "inputs=no") != 0;
        sends_called &= strcmp(argv[i], "called=no") != 0;
    }
    if (!counts_inputs && !sends_called)
        return;
    words_keep_environment();
    char *end = line; /* a copy, as sbatch reorders its arguments */
    for (int i = 0; command_line[i] && i < MOST_WORDS && end < line + sizeof line - 1; i++) {
        words[i] = end;
        end = (char *)mempcpy(end, command_line[i], strnlen(command_line[i], line + sizeof line - 1 - end)) + 1;
    }
    /* Its first use reads the environment, which the thread must not do while sbatch changes it. */
    fnmatch("[a]", "a", 0);
    clock_gettime(CLOCK_REALTIME, &began);
    pthread_attr_t own_stack;
    pthread_attr_init(&own_stack);
    pthread_attr_setstack(&own_stack, stack, sizeof stack);
    /* sbatch will soon wait for the thread. To wake another CPU can take longer than the reading. */
    cpu_set_t this_cpu = {0};
    CPU_SET(sched_getcpu(), &this_cpu);
    if (CPU_COUNT(&this_cpu))
        pthread_attr_setaffinity_np(&own_stack, sizeof this_cpu, &this_cpu);
    is_reading = pthread_create(&reader, &own_stack, read_job, NULL) == 0;
    pthread_attr_destroy(&own_stack);
}

/*
 * slurmctld at debug3 logs a job's first three variables. The text is set last, after three of ours
 * that are always there. Of a heterogeneous job, only the first component gets it.
 */
void inputs_hand_over(void)
{
    unsetenv(CALLED_VARIABLE);
    if (!is_reading)
        return;
    is_reading = false;
    struct timespec deadline = after_ms(PATIENCE_MS);
    if (pthread_timedjoin_np(reader, NULL, &deadline))
        return abandon(reader);
    if (counts_inputs)
        setenv(INPUT_VARIABLE, sizes, 1);
    if (sends_called && *called_text())
        setenv(CALLED_VARIABLE, called_text(), 1);
}
