/* Finds the code and settings that a job calls, and those that they name in turn. See called-files.md. */
#define _GNU_SOURCE
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "reading.h"

/* Together under the 64 KiB that job_submit.lua passes on. A project's code leaves room for its settings. */
#define MOST_SENT 16
#define MOST_CODE 12
#define BYTES_A_FILE 4000
#define NAME_BYTES 200
#define MOST_NESTED_SCRIPTS 4

#define SETTINGS_SUFFIXES \
    " .yaml .yml .json .toml .ini .cfg .conf .config .gin .in .inp .i .nml .namelist .mdp .gjf .com .lmp .par " \
    ".param .params .prm .nw "
#define RESULT_WORDS " out output result metric log summary report stat state history score checkpoint "
#define WRITING_WORDS " w wt wb a dump write save to out output outfile outdir result log "
/* Looking for each of these in the project would cost several calls to its file system. */
#define LIBRARIES \
    " __future__ abc argparse collections copy csv dataclasses datetime enum functools glob gzip io itertools " \
    "json logging math matplotlib multiprocessing numpy os pandas pathlib pickle random re scipy shutil sklearn " \
    "subprocess sys time tomllib torch tqdm typing warnings yaml snakemake pip "

bool sends_called = true;
static struct sent {
    const char *path, *text;
    const char *folder; /* the job's directory when it named the file */
    enum kind kind;
    bool names_inputs;
} sent[MOST_SENT], *following;
static int sent_count, code_count, followed_count;
static char all_text[MOST_SENT * BYTES_A_FILE + 1], *text_end = all_text;

const char *called_text(void)
{
    return all_text;
}

enum kind kind_of(const char *path)
{
    const char *base = base_name(path), *suffix = strrchr(base, '.') ?: "";
    if (is_among(suffix, " .sh .bash .slurm .sbatch ") || is_among(base, " .command.run .command.stage "))
        return SHELL;
    if (!strcmp(suffix, ".py"))
        return PYTHON;
    if (!strcmp(suffix, ".smk") || !strcasecmp(base, "Snakefile"))
        return SNAKEFILE;
    if (is_among(suffix, " .R .r .Rmd .jl .pl .m .nf .lua .do "))
        return CODE;
    bool is_deck = !strncmp(base, "in.", 3) || !strncmp(base, "namelist.", 9) || !strcmp(base, "INCAR");
    if (is_among(suffix, " .txt .dat .xml "))
        is_deck = has_word(base, strlen(base), " config param parameter setting deck ");
    else if (is_deck)
        is_deck = !is_among(suffix, " .csv .tsv .gz .fq .fa .fastq .fasta .vcf .sam ");
    return is_deck || is_among(suffix, SETTINGS_SUFFIXES) ? SETTINGS : DATA;
}

/* A script's first line may say more than its name does, as for Nextflow's .command.sh. */
static enum kind kind_by_first_line(const char *text, enum kind kind)
{
    size_t length = strcspn(text, "\n");
    if (strncmp(text, "#!", 2) || kind == SNAKEFILE)
        return kind;
    return has_word(text, length, " sh bash zsh ksh ") ? SHELL : has_word(text, length, " python ") ? PYTHON : CODE;
}

static bool has_room_for(enum kind kind)
{
    return sent_count < MOST_SENT && (kind == SETTINGS || code_count < MOST_CODE);
}

/* A copy that outlasts the pass. */
static const char *kept(const char *path)
{
    static char paths[2 * MOST_SENT * PATH_MAX], *end = paths;
    const char *start = end;
    end = (char *)mempcpy(end, path, strnlen(path, PATH_MAX - 1)) + 1;
    return start;
}

static void add_file(const char *path, const char *text, enum kind kind)
{
    const char *home = value_of("SLURM_SUBMIT_DIR") ?: "", *suffix = strrchr(path, '.') ?: "";
    if (!has_room_for(kind))
        return;
    code_count += kind != SETTINGS;
    struct sent *entry = &sent[sent_count++];
    entry->path = kept(path), entry->folder = kept(directory), entry->text = text, entry->kind = kind;
    /* A workflow's files name the inputs of all its jobs. */
    entry->names_inputs = kind != SNAKEFILE && (!following || following->names_inputs);
    const char *name = strstr(path, "/../") ? without_dots(path) : path;
    if (!strncmp(name, home, strlen(home)) && name[strlen(home)] == '/')
        name += strlen(home) + 1;
    name += strlen(name) > NAME_BYTES ? strlen(name) - NAME_BYTES : 0;
    size_t heading = sprintf(text_end, "==> %.*s <==\n", (int)strcspn(name, "\r\n"), name);
    text_end += heading;
    text_end += excerpt(without_comments(text, is_among(suffix, " .gjf .com ")), text_end, BYTES_A_FILE - heading);
}

/* A shell script is gone through at once, with its `arguments`. They are NULL if it is sourced. */
void note_called(const char *path, enum kind kind, const char *const *arguments)
{
    static struct file *running[MOST_NESTED_SCRIPTS];
    static int depth;
    const char *base = base_name(path), *text;
    if (!sends_called || (kind != SHELL && !has_room_for(kind)) ||
        (kind == SETTINGS && has_word(base, strlen(base), RESULT_WORDS)))
        return;
    struct file *file = look_at(path = located(path));
    bool may_be_binary = kind == CODE && kind_of(path) == DATA;
    if (!file || file->is_written || (may_be_binary && (!(file->mode & S_IXUSR) || file->size > 1 << 16)))
        return;
    if (!(text = text_of(file, path)) || (may_be_binary && strncmp(text, "#!", 2)))
        return;
    kind = kind_by_first_line(text, kind);
    if (!file->is_sent && !is_among(base, " .command.run .command.stage ")) /* Nextflow's own */
        add_file(path, text, kind);
    file->is_sent = true;
    for (int i = 0; i < depth; i++)
        kind = running[i] == file ? DATA : kind;
    if (kind != SHELL || depth == MOST_NESTED_SCRIPTS)
        return;
    const char *all[11] = {path};
    for (int i = 0; arguments && arguments[i] && i < 9; i++)
        all[i + 1] = arguments[i];
    define("BASH_SOURCE", path);
    running[depth++] = file;
    run_script(text, arguments ? all : NULL);
    depth--;
}

static const char *folder_of(const char *path)
{
    return copy(path, base_name(path) - path - (strchr(path, '/') != NULL));
}

static bool note_module_in(const char *folder, const char *name, const char *in_package)
{
    const char *stem = concatenate(folder, "/", name), *endings[] = {".py", in_package};
    for (int i = 0; i < 2; i++) {
        const char *path = concatenate(stem, endings[i], "");
        if (look_at(located(path)))
            return note_called(path, PYTHON, NULL), true;
    }
    return false;
}

/* Only the project's own modules: beside the file that imports them, in the job's directory or on PYTHONPATH. */
static void find_module(const char *name, const char *in_package)
{
    size_t dots = strspn(name, "."), length = strlen(name + dots);
    char *path = allocate(length + 1);
    if (!sends_called || !path || !name_length(name + dots) || (!dots && is_among(copy(name, name_length(name)), LIBRARIES)))
        return;
    for (size_t i = 0; i <= length; i++)
        path[i] = name[dots + i] == '.' ? '/' : name[dots + i];
    const char *folder = following ? folder_of(following->path) : directory;
    for (size_t i = 1; i < dots; i++)
        folder = folder_of(folder);
    if (note_module_in(folder, path, in_package) || dots)
        return;
    for (int i = sent_count; i--;) /* that of the main program */
        folder = sent[i].kind == PYTHON ? folder_of(sent[i].path) : folder;
    const char *folders = concatenate(folder, ":.:", value_of("PYTHONPATH") ?: "");
    for (; *(folders += strspn(folders, ":")); folders += length) {
        folder = copy(folders, length = strcspn(folders, ":"));
        if (note_module_in(strcmp(folder, ".") ? folder : directory, path, in_package))
            return;
    }
}

/* As in `python -m NAME`. */
void note_module(const char *name)
{
    if (!isdigit((unsigned char)*name))
        find_module(name, "/__main__.py");
}

/* `import a, b.c as d`, or `from a import b`, where b may be a module too. */
static void follow_import(const char *line)
{
    const char *package = "", *before = "";
    for (size_t length; *(line += strspn(line, " \t,()")) && *line != ';'; line += length) {
        const char *word = copy(line, length = strcspn(line, " \t,();"));
        if (!strcmp(before, "from"))
            find_module(word, "/__init__.py"), package = concatenate(word, line[length - 1] == '.' ? "" : ".", "");
        else if (!is_among(word, " from import as ") && strcmp(before, "as"))
            find_module(concatenate(package, word, ""), "/__init__.py");
        before = word;
    }
}

/* A relative path may start at the job's directory, or at the file that names it. */
static void follow_path(const char *path)
{
    if (*path != '/' && !look_at(located(path)))
        path = concatenate(folder_of(following->path), "/", path);
    if (following->names_inputs)
        count_input(path);
    if (kind_of(path) != DATA)
        note_called(path, kind_of(path), (const char *[]){NULL});
}

/* In code, a path stands in quotes. */
static void follow_paths(const char *line)
{
    char quote = '\0';
    for (const char *at = line; *at;) {
        size_t length = strcspn(at, BLANKS "\"'=,;:()[]<>|&`");
        const char *dot = memrchr(at, '.', length);
        bool has_suffix = dot && isalpha((unsigned char)dot[1]) && !memchr(at, '*', length);
        if (has_suffix && (quote || following->kind == SETTINGS)) {
            const char *path = copy(at, length);
            size_t before = at - line > 40 ? 40 : at - line;
            if (!has_word(at - before, before, WRITING_WORDS) && !has_word(at + length, strnlen(at + length, 12), " w wt wb a "))
                follow_path(following->kind == SETTINGS ? expanded(path) : path);
        }
        at += length;
        if (*at == '"' || *at == '\'')
            quote = !quote ? *at : quote == *at ? '\0' : quote;
        at += *at != '\0';
    }
}

/* Goes through the files that are not shell, and so may add more. */
void follow_called(void)
{
    const char *outside = directory;
    for (; followed_count < sent_count; followed_count++) {
        following = &sent[followed_count];
        directory = following->folder;
        const char *text = following->kind == SHELL ? "" : following->text;
        for (size_t length; *(text += strspn(text, BLANKS)) && allocate(1); text += strcspn(text, "\r\n")) {
            bool is_import = !strncmp(text, "import ", 7) || !strncmp(text, "from ", 5);
            length = before_comment(text);
            if (is_import && following->kind != SETTINGS && memmem(text, length, "import ", 7))
                follow_import(copy(text, length));
            else if (following->kind == SETTINGS || memchr(text, '"', length) || memchr(text, '\'', length))
                follow_paths(copy(text, length));
        }
    }
    following = NULL;
    directory = outside;
}
