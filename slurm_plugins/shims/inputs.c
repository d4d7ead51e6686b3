/*
 * In sbatch, as its user: adds up the sizes of the files that the job's script and arguments name.
 *
 * This reads words, not shell. A file that it misses or takes for an input only makes a worse hint.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "shim.h"

#define INPUT_VARIABLE "SLURM_SFIT_INPUT"
/* A busy or hung file system delays sbatch by no more than this. The size is then unknown. */
#ifndef PATIENCE_MS
#define PATIENCE_MS 250
#endif
#define TEXT_BYTES 65536
#define MOST_LOOKS 1024
/* The most matches of one pattern that are measured. The rest are estimated from these. */
#define MOST_MATCHES 128
#define MOST_VARIABLES 2048
#define DEFINITIONS_BYTES (256 << 10)
/* All memory is static. A thread's first malloc, and a stack of glibc's, would double our time. */
#define STACK_BYTES (512 << 10)
#define SEPARATORS " \t\r\n;|&()<>`,"

/*
 * The script's own variables come last, and win. The environment is copied, as sbatch goes on to
 * change it.
 */
static char *variables[MOST_VARIABLES];
static int variable_count, looks, file_count;
static struct { dev_t device; ino_t inode; } files[MOST_LOOKS];
static char directory[PATH_MAX] = ".";
static long long total;
static char line[TEXT_BYTES], *line_end = line;
static pthread_t adder;
static bool is_adding;

static void define(const char *name, int length, const char *value)
{
    static char definitions[DEFINITIONS_BYTES];
    static size_t used;
    size_t room = sizeof definitions - used;
    size_t size = snprintf(definitions + used, room, "%.*s=%s", length, name, value) + 1;
    if (variable_count < MOST_VARIABLES && size <= room) {
        variables[variable_count++] = definitions + used;
        used += size;
    }
}

static size_t name_length(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    return length;
}

static const char *value_of(const char *name, size_t length)
{
    for (int i = variable_count; length && i--;)
        if (!strncmp(variables[i], name, length) && variables[i][length] == '=')
            return variables[i] + length + 1;
    return NULL;
}

/* Drops quotes and fills variables in. One that is not known yet, as a task's id, becomes `?*`. */
static void expand(const char *word, char path[PATH_MAX])
{
    size_t used = 0;
    while (*word && used < PATH_MAX - 1) {
        const char *value = NULL;
        if (*word == '~' && !used && word[1] == '/') {
            value = value_of("HOME", 4) ?: "";
            word++;
        } else if (*word == '$') {
            bool has_braces = *++word == '{';
            size_t length = name_length(word += has_braces);
            value = value_of(word, length) ?: "?*";
            word = has_braces && strchr(word, '}') ? strchr(word, '}') + 1 : word + length;
        } else if (!strchr("\"'\\", *word++)) {
            path[used++] = word[-1];
        }
        while (value && *value && used < PATH_MAX - 1)
            path[used++] = *value++;
    }
    path[used] = '\0';
}

static bool locate(const char *path, char full[PATH_MAX])
{
    return snprintf(full, PATH_MAX, "%s/%s", *path == '/' ? "" : directory, path) < PATH_MAX;
}

static void change_directory(const char *path)
{
    char full[PATH_MAX];
    if (!strchr(path, '*') && locate(path, full))
        strcpy(directory, full);
}

/* 0 for all but a regular file that is not counted yet. */
static long long new_size(const char *path)
{
    struct stat file;
    if (looks++ >= MOST_LOOKS || stat(path, &file) || !S_ISREG(file.st_mode))
        return 0;
    for (int i = 0; i < file_count; i++)
        if (files[i].device == file.st_dev && files[i].inode == file.st_ino)
            return 0;
    files[file_count].device = file.st_dev;
    files[file_count++].inode = file.st_ino;
    return file.st_size;
}

/* A pattern names all of its matches. An unknown variable picks one, so the largest counts. */
static void count(const char *path)
{
    char full[PATH_MAX];
    const char *base = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (!base[strspn(base, "?*.")] || looks >= MOST_LOOKS || !locate(path, full))
        return;
    if (!strchr(path, '*')) {
        total += new_size(full);
        return;
    }
    glob_t matches;
    long long sum = 0, largest = 0;
    if (strpbrk(full, "*?[\\") < strrchr(full, '/') || glob(full, GLOB_NOSORT, NULL, &matches))
        return; /* a pattern for directories could walk a whole file system, or fill our stack */
    size_t step = matches.gl_pathc / MOST_MATCHES + 1, looked_at = 0;
    for (size_t i = 0; i < matches.gl_pathc; i += step, looked_at++) {
        long long size = new_size(matches.gl_pathv[i]);
        sum += size;
        largest = size > largest ? size : largest;
    }
    total += strstr(path, "?*") ? largest : (long long)((double)sum / looked_at * matches.gl_pathc);
    globfree(&matches);
}

static bool names_an_output(const char *option)
{
    return !strcmp(option, "-o") || !strcmp(option, "-e") || !strcmp(option, "of") ||
           !strncmp(option, "--out", 5) || !strncmp(option, "--err", 5) || !strcmp(option, "tee");
}

static void read_word(char *word, const char *before)
{
    char path[PATH_MAX], *equals = strchr(word, '=');
    expand(equals ? equals + 1 : word, path);
    if (equals) {
        *equals = '\0';
        if (name_length(word) == strlen(word))
            define(word, strlen(word), path);
        if (!strcmp(word, "--chdir"))
            change_directory(path);
        else if (!names_an_output(word) && !strcasestr(word, "out") && strpbrk(path, "./"))
            count(path);
        *equals = '=';
    } else if (!strcmp(before, "cd") || !strcmp(before, "-D") || !strcmp(before, "--chdir")) {
        change_directory(path);
    } else if (!names_an_output(before) && strpbrk(path, "./")) {
        count(path);
    }
}

static void read_commands(char *text)
{
    const char *before = "";
    for (bool is_written = false; *text;) {
        if (*text == '#' && strncmp(text, "#SBATCH", 7)) {
            text += strcspn(text, "\n");
            continue;
        }
        size_t length = strcspn(text, SEPARATORS);
        char separator = text[length];
        text[length] = '\0';
        if (length && !is_written)
            read_word(text, before);
        if (length)
            before = text;
        is_written = separator == '>' || (is_written && !length);
        text += length + (separator != '\0');
    }
}

static bool read_script(const char *path, char text[TEXT_BYTES + 1])
{
    struct stat file;
    int fd = stat(path, &file) || !S_ISREG(file.st_mode) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, TEXT_BYTES);
    text[length > 0 ? length : 0] = '\0';
    close(fd);
    return true;
}

/* sbatch's own options come first, then the script, and then its arguments. */
static void *add_up(void *unused)
{
    static char script[TEXT_BYTES + 1];
    char number[16];
    bool has_script = false;
    const char *before = "";
    int position = 0;
    for (char *word = line, *next; word < line_end; before = word, word = next) {
        next = word + strlen(word) + 1;
        if (has_script) {
            define(number, snprintf(number, sizeof number, "%d", ++position), word);
            if (!strpbrk(word, "./=") && !names_an_output(before))
                count(word);
            read_word(word, before);
        } else if (!strncmp(word, "--wrap=", 7) || !strcmp(before, "--wrap")) {
            strcpy(script, word + (strcmp(before, "--wrap") ? 7 : 0));
            has_script = true;
        } else if (*word != '-' && read_script(word, script)) {
            new_size(word); /* it is no input of its own */
            has_script = !strncmp(script, "#!", 2); /* or an option's value, as an old output is */
        } else {
            read_word(word, before);
        }
    }
    if (has_script)
        read_commands(script);
    return unused;
}

/* sbatch may unload the plugin while the thread still waits for a file system. */
static void abandon(pthread_t thread)
{
    Dl_info plugin;
    if (dladdr(directory, &plugin))
        dlopen(plugin.dli_fname, RTLD_NOW | RTLD_NODELETE);
    pthread_detach(thread);
}

void inputs_begin(int argc, char **argv)
{
    static char stack[STACK_BYTES] __attribute__((aligned(64)));
    unsetenv(INPUT_VARIABLE);
    for (int i = 0; i < argc; i++)
        if (!strcmp(argv[i], "inputs=no"))
            return;
    for (char **variable = environ; *variable && variable_count < MOST_VARIABLES / 2; variable++)
        variables[variable_count++] = *variable;
    for (char **word = command_line; *word && line_end < line + sizeof line - 1; word++) {
        size_t length = strnlen(*word, line + sizeof line - 1 - line_end);
        line_end = (char *)mempcpy(line_end, *word, length) + 1;
    }
    define("SLURM_SUBMIT_DIR", 16, value_of("PWD", 3) ?: ".");
    /* Its first use reads the environment, which the thread must not do while sbatch changes it. */
    fnmatch("[a]", "a", 0);
    pthread_attr_t own_stack;
    pthread_attr_init(&own_stack);
    pthread_attr_setstack(&own_stack, stack, sizeof stack);
    is_adding = pthread_create(&adder, &own_stack, add_up, NULL) == 0;
    pthread_attr_destroy(&own_stack);
}

void inputs_note_size(void)
{
    if (!is_adding)
        return;
    is_adding = false;
    char size[32];
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PATIENCE_MS * 1000000L;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    if (pthread_timedjoin_np(adder, NULL, &deadline))
        abandon(adder);
    else if (total && snprintf(size, sizeof size, "%lld", total) > 0)
        setenv(INPUT_VARIABLE, size, 1);
}
