/*
 * What sbatch's thread uses to find a job's inputs and called files. inputs.c starts it.
 *
 * Nothing is run, and only regular files are opened. What is missed or misread only makes a worse
 * hint. All memory is static: a thread's first malloc, and a stack of glibc's, would double our time.
 */
#ifndef SLURMFIT_READING_H
#define SLURMFIT_READING_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* Stands for what is not known before the job runs. As a pattern, it matches any name. */
#define UNKNOWN "?*"
#define TASK_VARIABLE "SLURM_ARRAY_TASK_ID"
#define BLANKS " \t\r\n"
#define MOST_WORDS 1024
/* A longer file is data. */
#define FILE_BYTES (1 << 20)
#define CREDENTIAL_WORDS \
    " secret credential cred password passwd token key apikey auth oauth netrc vault kaggle account private pem "

struct command {
    const char *words[MOST_WORDS + 1]; /* and a NULL */
    int count;
    const char *input, *input_file; /* its standard input, if either is known */
};

/* What stat() said of a path, and the file's text once it has been read. */
struct file {
    unsigned long long path_hash;
    dev_t device;
    ino_t inode;
    mode_t mode; /* 0 if there is no such file */
    long long size;
    const char *text;
    bool was_opened, is_written, is_sent;
    int counted_in; /* the last pass that added its size */
};

#pragma GCC visibility push(hidden)

/* words.c. Strings last until the next `words_begin_pass`. They are UNKNOWN once memory is used up. */
void words_keep_environment(void);
void words_begin_pass(void);
char *allocate(size_t size);
const char *copy(const char *text, size_t length);
const char *all_joined(const char *const *parts, int count);
const char *concatenate(const char *first, const char *second, const char *third);
bool is_among(const char *word, const char *list); /* `list` is words, with a space on each side */
const char *base_name(const char *path);
size_t name_length(const char *text);
void define(const char *name, const char *value);
const char *value_of(const char *name); /* NULL if it is not set */
const char *bracketed(const char **cursor);
const char *next_word(const char **cursor);
const char *expanded(const char *text);
bool calculate(const char *expression, long *result);
extern bool uses_task_id;
extern _Atomic bool is_abandoned; /* then no memory is left, which ends every loop */

/* commands.c */
void run_script(const char *text, const char *const *arguments);
const char *output_of(const char *commands);
void notice_words(const char *const *words);

/* lists.c. `filter` is NULL for a program that it does not know. */
const char *filter(const struct command *command);
const char *line_at(const char *text, long number);
const char *as_lines(const char *words);

/* paths.c */
extern const char *directory;
extern long long input_bytes;
void paths_begin_pass(bool is_shared);
bool paths_are_used_up(void);
const char *located(const char *path);
const char *without_dots(const char *path);
void change_directory(const char *path);
struct file *look_at(const char *full_path); /* NULL for all but a regular file */
const char *text_of(struct file *file, const char *full_path);
const char *matches_of(const char *pattern);
void count_input(const char *path);
bool has_word(const char *text, size_t length, const char *list);
bool may_be_read(const char *full_path);

/* called.c */
enum kind { DATA, SHELL, PYTHON, SNAKEFILE, CODE, SETTINGS };
extern bool sends_called;
enum kind kind_of(const char *path);
void note_called(const char *path, enum kind kind, const char *const *arguments);
void note_module(const char *name);
void follow_called(void);
const char *called_text(void);

/* excerpt.c */
size_t before_comment(const char *line);
const char *without_comments(const char *text, bool keeps_hash_lines);
size_t excerpt(const char *text, char *out, size_t room);

#pragma GCC visibility pop

#endif
