/* Works out what sed, awk, head and the like would print, as an array's task uses them to pick its input. */
#define _GNU_SOURCE
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "reading.h"

static const char *after_line(const char *text)
{
    text = strchrnul(text, '\n');
    return text + (*text != '\0');
}

static const char *after_lines(const char *text, long count)
{
    while (count-- > 0 && *text)
        text = after_line(text);
    return text;
}

/* The first is number 1. */
const char *line_at(const char *text, long number)
{
    text = after_lines(text, number - 1);
    return number > 0 && *text ? copy(text, strcspn(text, "\r\n")) : UNKNOWN;
}

/* A line for each word, or for each of its matches. */
const char *as_lines(const char *words)
{
    if (strchr(words, '*'))
        return strstr(words, UNKNOWN) ? UNKNOWN "\n" : matches_of(words);
    char *lines = allocate(strlen(words) + 2), *end = lines;
    if (!lines)
        return UNKNOWN;
    for (size_t length; *(words += strspn(words, BLANKS)); words += length) {
        end = mempcpy(end, words, length = strcspn(words, BLANKS));
        *end++ = '\n';
    }
    *end = '\0';
    return lines;
}

/* With no separator, any run of blanks is one. Field 0 is the whole line. */
static const char *field_of(const char *line, long number, char separator)
{
    const char *ends = separator ? (char[]){separator, '\r', '\n', '\0'} : BLANKS;
    if (!number)
        return copy(line, strcspn(line, "\r\n"));
    line += separator ? 0 : strspn(line, " \t");
    while (--number > 0 && !strchr("\r\n", *(line += strcspn(line, ends))))
        line += separator ? 1 : strspn(line, " \t");
    return copy(line, strcspn(line, ends));
}

/* The value of `-n 3` or `-n3`. */
static const char *option(const struct command *command, const char *letter)
{
    for (const char *const *word = command->words + 1; *word; word++)
        if (!strncmp(*word, letter, 2))
            return (*word)[2] ? *word + 2 : word[1];
    return NULL;
}

/* The first word after the program that is no option. `valued` lists the options that take the next. */
static const char *const *operands(const struct command *command, const char *valued)
{
    const char *const *word = command->words + 1;
    while (*word && **word == '-')
        word += 1 + (is_among(*word, valued) && word[1]);
    return word;
}

/* A list is read only for a known task, and never leaves sbatch. */
static const char *input_of(const struct command *command, const char *path)
{
    const char *task = value_of(TASK_VARIABLE) ?: UNKNOWN;
    if (!(path = path ?: command->input_file))
        return command->input ?: UNKNOWN;
    struct file *file = strcmp(task, UNKNOWN) ? look_at(path = located(path)) : NULL;
    return (file ? text_of(file, path) : NULL) ?: UNKNOWN;
}

/* `sed -n 3p` or `sed '3q;d'` */
static const char *sed(const struct command *command)
{
    const char *const *words = operands(command, " ");
    if (!*words)
        return NULL;
    char *end;
    long number = strtol(*words, &end, 10);
    const char *text = input_of(command, words[1]);
    return end != *words && strchr("pq{!", end[strspn(end, " ")]) ? line_at(text, number) : UNKNOWN;
}

static const char *head_or_tail(const struct command *command, bool is_head)
{
    const char *const *files = operands(command, " -n ");
    const char *text = input_of(command, *files), *count = option(command, "-n");
    count = count ?: files > command->words + 1 ? command->words[1] + 1 : "10";
    if (!isdigit((unsigned char)count[*count == '+']))
        return UNKNOWN;
    if (is_head)
        return copy(text, after_lines(text, atol(count)) - text);
    if (*count == '+')
        return after_lines(text, atol(count) - 1);
    long lines = 0;
    for (const char *at = text; *at; at = after_line(at))
        lines++;
    return after_lines(text, lines - atol(count));
}

/* `NR == n {print $2}` or `$1 == n {print $2}`, or either half alone. */
static const char *awk(const struct command *command)
{
    const char *const *words = operands(command, " -v -F "), *between = option(command, "-F") ?: "";
    if (!*words)
        return NULL;
    for (const char *const *word = command->words + 1; word < words; word++) {
        const char *setting = *word + (strncmp(*word, "-v", 2) ? 0 : 2), *equals = strchr(setting, '=');
        if (equals)
            define(copy(setting, equals - setting), equals + 1);
    }
    const char *program = *words + strspn(*words, BLANKS "("), *text = input_of(command, words[1]);
    const char *test = strstr(program, "=="), *print = strstr(program, "print $");
    char separator = strcmp(between, "\\t") ? *between : '\t';
    long wanted = 1;
    if (test && !calculate(copy(test + 2, strcspn(test + 2, "{)")), &wanted))
        return UNKNOWN;
    if (!test || *program != '$')
        text = line_at(text, wanted);
    for (const char *key; test && *program == '$' && *text; text = after_line(text))
        if (isdigit((unsigned char)*(key = field_of(text, atol(program + 1), separator))) && atol(key) == wanted)
            break;
    return *text && !strstr(text, UNKNOWN) ? field_of(text, print ? atol(print + 7) : 0, separator) : UNKNOWN;
}

static const char *cut(const struct command *command)
{
    const char *text = input_of(command, *operands(command, " -d -f ")), *field = option(command, "-f");
    const char *separator = option(command, "-d") ?: "\t";
    char *fields = field && *text ? allocate(strlen(text) + 2) : NULL, *end = fields;
    for (; fields && *text; text = after_line(text)) {
        const char *one = field_of(text, atol(field), *separator);
        end = stpcpy(mempcpy(end, one, strnlen(one, strcspn(text, "\n"))), "\n");
    }
    return fields && *fields != '\n' ? fields : UNKNOWN;
}

static const char *base_of(const char *path, const char *suffix)
{
    const char *base = base_name(path);
    size_t length = strlen(base), cut = suffix ? strlen(suffix) : 0;
    return cut && cut < length && !strcmp(base + length - cut, suffix) ? copy(base, length - cut) : base;
}

const char *filter(const struct command *command)
{
    const char *program = base_name(*command->words), *const *words = operands(command, " "), *all = "";
    if (!strcmp(program, "sed"))
        return sed(command);
    if (is_among(program, " head tail "))
        return head_or_tail(command, *program == 'h');
    if (is_among(program, " awk gawk "))
        return awk(command);
    if (!strcmp(program, "cut"))
        return cut(command);
    if (is_among(program, " cat sort "))
        return *program == 's' && command->count > 1 ? UNKNOWN : input_of(command, *words);
    if (is_among(program, " tr xargs ")) /* people use these to trim blanks */
        return command->input ?: UNKNOWN;
    if (!strcmp(program, "pwd"))
        return directory;
    if (!*words)
        return NULL;
    if (!strcmp(program, "basename"))
        return base_of(*words, words[1]);
    if (!strcmp(program, "dirname"))
        return strchr(*words, '/') ? copy(*words, base_name(*words) - 1 - *words) : ".";
    if (is_among(program, " realpath readlink "))
        return located(*words);
    if (!is_among(program, " ls echo "))
        return NULL;
    for (; *words; words++)
        all = *program == 'l' ? concatenate(all, as_lines(*words), "") : concatenate(all, *all ? " " : "", *words);
    return all;
}
