/* Reads one word of a shell script, and fills in its variables as far as they are known at sbatch. */
#define _GNU_SOURCE
#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "reading.h"

#define ARENA_BYTES (8 << 20)
#define MOST_VARIABLES 1024
#define MOST_NESTING 8
#define WORD_ENDS BLANKS ";|&()<>"

bool uses_task_id;
_Atomic bool is_abandoned;
static char arena[ARENA_BYTES];
static size_t arena_used;
static const char *environment[MOST_VARIABLES + 1];
static struct { const char *name, *value; } variables[MOST_VARIABLES];
static int variable_count;

/* A copy, as sbatch goes on to change it. glibc never frees the strings. */
void words_keep_environment(void)
{
    for (int i = 0; i < MOST_VARIABLES && environ[i]; i++)
        environment[i] = environ[i];
}

void words_begin_pass(void)
{
    arena_used = variable_count = 0;
}

char *allocate(size_t size)
{
    return is_abandoned || size > ARENA_BYTES - arena_used ? NULL : arena + (arena_used += size) - size;
}

static const char *join(const char *start, const char *more, size_t length)
{
    char *text = allocate(strlen(start) + length + 1);
    if (text)
        *(char *)mempcpy(stpcpy(text, start), more, length) = '\0';
    return text ?: UNKNOWN;
}

const char *copy(const char *text, size_t length)
{
    return join("", text, length);
}

const char *all_joined(const char *const *parts, int count)
{
    size_t size = 1;
    for (int i = 0; i < count; i++)
        size += strlen(parts[i]);
    char *text = allocate(size), *end = text;
    for (int i = 0; text && i <= count; i++)
        end = stpcpy(end, i < count ? parts[i] : "");
    return text ?: UNKNOWN;
}

const char *concatenate(const char *first, const char *second, const char *third)
{
    return all_joined((const char *[]){first, second, third}, 3);
}

bool is_among(const char *word, const char *list)
{
    size_t length = strlen(word);
    for (const char *at = list; length && (at = strstr(at + 1, word));)
        if (at[-1] == ' ' && at[length] == ' ')
            return true;
    return false;
}

const char *base_name(const char *path)
{
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

size_t name_length(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    return length;
}

void define(const char *name, const char *value)
{
    int i = 0;
    while (i < variable_count && strcmp(variables[i].name, name))
        i++;
    if (i == MOST_VARIABLES)
        return;
    variables[i].name = name;
    variables[i].value = value;
    variable_count += i == variable_count;
}

const char *value_of(const char *name)
{
    size_t length = strlen(name);
    uses_task_id |= !strcmp(name, TASK_VARIABLE);
    if (!strcmp(name, "PWD"))
        return directory;
    for (int i = 0; i < variable_count; i++)
        if (!strcmp(variables[i].name, name))
            return variables[i].value;
    for (const char **entry = environment; length && *entry; entry++)
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}

/* The bracket that closes this one, or the end of the text. */
static const char *closing(const char *opening)
{
    char closer = *opening == '(' ? ')' : *opening == '[' ? ']' : '}';
    const char *at = opening;
    for (int depth = 1; depth && *++at;)
        depth += (*at == *opening) - (*at == closer);
    return at;
}

/* What stands between the bracket at the cursor and its closing one. */
const char *bracketed(const char **cursor)
{
    const char *start = *cursor + 1, *end = closing(*cursor);
    *cursor = end + (*end != '\0');
    return copy(start, end - start);
}

static bool next_number(const char **cursor, long *number)
{
    const char *at = *cursor + strspn(*cursor, BLANKS);
    size_t length = name_length(at);
    *cursor = at + length + strspn(at + length, BLANKS);
    const char *digits = isdigit((unsigned char)*at) ? at : value_of(copy(at, length)) ?: "";
    *number = atol(digits);
    return isdigit((unsigned char)*digits) && *number < INT_MAX;
}

/* Sums of products of whole numbers and variables, with no brackets. */
bool calculate(const char *expression, long *result)
{
    long term, next;
    bool is_known = next_number(&expression, &term);
    for (*result = 0; is_known && *expression;) {
        char sign = *expression++;
        is_known = next_number(&expression, &next) && labs(term) < INT_MAX;
        if (sign == '+' || sign == '-')
            *result += term, term = sign == '+' ? next : -next;
        else if (is_known && (sign == '*' || (next && strchr("/%", sign))))
            term = sign == '*' ? term * next : sign == '/' ? term / next : term % next;
        else
            is_known = false;
    }
    *result += term;
    return is_known;
}

static const char *in_digits(const char *expression)
{
    long number;
    char digits[24], *first = digits + sizeof digits;
    if (!calculate(expression, &number) || number < 0)
        return UNKNOWN;
    do
        *--first = '0' + number % 10;
    while (number /= 10);
    return copy(first, digits + sizeof digits - first);
}

/* As ${NAME%PATTERN} does, and `%%`, `#` and `##`. */
static const char *trimmed(const char *value, const char *operation)
{
    bool is_longest = operation[1] == *operation, is_suffix = *operation == '%';
    const char *pattern = expanded(operation + 1 + is_longest);
    size_t length = strnlen(value, PATH_MAX);
    for (size_t step = 0; step <= length && length < 512; step++) {
        size_t cut = is_longest == is_suffix ? step : length - step;
        if (!fnmatch(pattern, is_suffix ? value + cut : copy(value, cut), 0))
            return is_suffix ? copy(value, cut) : value + cut;
    }
    return value;
}

/* As ${NAME/OLD/NEW} does, for an OLD that is no pattern. */
static const char *replaced(const char *value, const char *change)
{
    const char *slash = strchrnul(change, '/'), *old = copy(change, slash - change);
    const char *found = strstr(value, old), *new = slash + (*slash == '/');
    return found ? concatenate(copy(value, found - value), new, found + strlen(old)) : value;
}

/* What stands in ${...}. An array is kept as lines. */
static const char *parameter(const char *text)
{
    const char *rest = text + (name_length(text) ?: *text == '@');
    const char *value = value_of(copy(text, rest - text));
    if (*rest == '[') {
        long index;
        const char *inside = expanded(bracketed(&rest));
        if (!is_among(inside, " @ * "))
            value = calculate(inside, &index) && value ? line_at(value, index + 1) : NULL;
    }
    rest += *rest == ':';
    if (*rest == '-' || *rest == '=')
        return value && *value ? value : expanded(rest + 1);
    if (!value || strstr(value, UNKNOWN))
        return value ?: UNKNOWN;
    if (*rest == '/')
        return replaced(value, expanded(rest + 1));
    return *rest == '%' || *rest == '#' ? trimmed(value, rest) : value;
}

/* The cursor is at a `$` or a backquote. */
static const char *substitution(const char **cursor)
{
    static int nesting;
    const char *at = *cursor + 1, *value = UNKNOWN;
    bool may_nest = nesting++ < MOST_NESTING;
    if (**cursor == '`') {
        const char *end = strchrnul(at, '`');
        value = may_nest ? output_of(copy(at, end - at)) : value;
        at = end + (*end != '\0');
    } else if (*at == '(' || *at == '{') {
        bool is_parameter = *at == '{';
        const char *inside = bracketed(&at);
        if (may_nest && is_parameter)
            value = parameter(inside);
        else if (may_nest)
            value = *inside == '(' ? in_digits(expanded(bracketed(&inside))) : output_of(inside);
    } else {
        size_t length = isdigit((unsigned char)*at) || *at == '@' ? 1 : name_length(at);
        value = length ? value_of(copy(at, length)) ?: UNKNOWN : "$";
        at += length;
    }
    nesting--;
    *cursor = at;
    return value;
}

static const char *text_up_to(const char **cursor, const char *ends)
{
    const char *at = *cursor, *word = "";
    if (!strncmp(at, "~/", 2) && *at++)
        word = value_of("HOME") ?: "";
    for (bool is_quoted = false; *at && (is_quoted || !strchr(ends, *at));) {
        if (*at == '"') {
            is_quoted = !is_quoted;
            at++;
        } else if (*at == '\'' && !is_quoted) {
            const char *end = strchrnul(++at, '\'');
            word = join(word, at, end - at);
            at = end + (*end != '\0');
        } else if (*at == '\\') {
            at += 1 + (at[1] == '\r');
            word = join(word, at, *at && *at != '\n');
            at += *at != '\0';
        } else if (*at == '$' || *at == '`') {
            const char *value = substitution(&at);
            word = *word ? concatenate(word, value, "") : value;
        } else {
            size_t length = 1 + strcspn(at + 1, is_quoted || !*ends ? "\"'\\$`" : WORD_ENDS "\"'\\$`");
            word = join(word, at, length);
            at += length;
        }
    }
    *cursor = at;
    return word;
}

const char *next_word(const char **cursor)
{
    return text_up_to(cursor, WORD_ENDS);
}

const char *expanded(const char *text)
{
    return text_up_to(&text, "");
}
