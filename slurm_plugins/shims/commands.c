/* Goes once through a shell script's commands, whatever its `if`s and loops, and notes what they name. */
#define _GNU_SOURCE
#include <ctype.h>
#include <string.h>

#include "reading.h"

/* Of scripts in scripts, subshells and substitutions. Each takes 8 KiB of the stack. */
#define MOST_DEPTH 12
#define BEFORE_A_COMMAND " if then else elif do while until ! { time exec export local declare readonly -a -r -x "
/* Their arguments are neither the job's inputs nor its code. */
#define READ_NOTHING " echo printf rm mkdir touch tee sbatch chmod module [ [[ test "
#define OUTPUT_WORDS " out output outfile outdir outpath err error log logfile save "

static const char *run(const char *text, bool is_substituted);

static bool names_an_output(const char *option)
{
    return is_among(option, " -o -e of ") || has_word(option, strlen(option), OUTPUT_WORDS);
}

/* What an earlier run left there says nothing of this one. */
static void note_written(const char *path)
{
    struct file *file = kind_of(path) == DATA ? NULL : look_at(located(path));
    if (file)
        file->is_written = true;
}

/* `option` is what stands before the path, and `after` the words that follow it. */
static void notice_path(const char *path, const char *option, const char *const *after)
{
    enum kind kind = kind_of(path);
    if ((kind == DATA || kind == SETTINGS) && names_an_output(option))
        return note_written(path);
    if (kind == DATA && has_word(option, strlen(option), " config conf cfg param parameter deck "))
        kind = SETTINGS;
    if (is_among(option, " source . bash sh ") && *path != '-' && kind != PYTHON)
        kind = SHELL;
    if (kind != DATA || strpbrk(path, "./"))
        count_input(path);
    if (kind != DATA)
        note_called(path, kind, is_among(option, " source . ") ? NULL : after);
}

static void notice(const char *word, const char *before, const char *const *after)
{
    const char *equals = strchr(word, '=');
    if (strpbrk(word, BLANKS ",") && !look_at(located(equals ? equals + 1 : word))) {
        if (!strcmp(before, "-c")) { /* as in `bash -c COMMANDS` */
            run(word, false);
            return;
        }
        for (size_t length; *(word += strspn(word, BLANKS ",")); word += length) {
            const char *part = copy(word, length = strcspn(word, BLANKS ","));
            notice(part, before, after);
            before = *part == '-' || isalpha((unsigned char)*part) ? part : before;
        }
    } else if (!strcmp(before, "-m") && !equals) {
        note_module(word);
    } else if (equals) {
        notice_path(equals + 1, copy(word, equals - word), after);
    } else {
        notice_path(word, before, after);
    }
}

void notice_words(const char *const *words)
{
    for (const char *before = ""; *words; words++) {
        notice(*words, before, words + 1);
        before = kind_of(*words) == DATA && !strchr(*words, '=') ? base_name(*words) : "";
        before = **words == '-' || is_among(before, " source . bash sh ") ? before : "";
    }
}

/* A program with no suffix may be a script. One with a suffix and no folder is on the PATH. */
static void notice_program(const char *const *words)
{
    const char *name = *words, *folders = value_of("PATH") ?: "";
    if (strchr(name, '/'))
        return note_called(name, kind_of(name) ?: CODE, words + 1);
    for (size_t length; kind_of(name) != DATA && *folders; folders += length + (folders[length] == ':')) {
        const char *path = concatenate(copy(folders, length = strcspn(folders, ":")), "/", name);
        if (look_at(located(path)))
            return note_called(path, kind_of(name), words + 1);
    }
}

static const char *standard_input(const struct command *command)
{
    struct command cat = {{"cat"}, 1, command->input, command->input_file};
    return filter(&cat) ?: UNKNOWN;
}

/* As `read A B` does. */
static void read_fields(const char *const *names, const char *line)
{
    bool is_known = !strstr(line, UNKNOWN);
    const char *ifs = value_of("IFS"), *separators = ifs && is_among(ifs, " , ; : ") ? ifs : BLANKS;
    for (size_t length; *names; names++) {
        if (**names == '-')
            continue;
        length = names[1] ? strcspn(line, separators) : strcspn(line, "\r\n");
        define(*names, is_known ? copy(line, length) : UNKNOWN);
        line += length + strspn(line + length, separators);
    }
}

static bool assign(const char *word)
{
    size_t length = name_length(word);
    if (!length || word[length] != '=')
        return false;
    define(copy(word, length), word + length + 1);
    if (!strchr(word, '\n') && kind_of(word + length + 1) != SHELL) /* a program may read the variable */
        notice(word, "", (const char *[]){NULL});
    return true;
}

/* Returns its output. Only a substitution needs that, and it then names no inputs by filtering them. */
static const char *carry_out(struct command *command, bool is_substituted)
{
    const char **words = command->words, *output;
    int skipped = 0;
    while (words[skipped] && (is_among(words[skipped], BEFORE_A_COMMAND) || assign(words[skipped])))
        skipped++;
    command->count -= skipped;
    memmove(words, words + skipped, (command->count + 1) * sizeof *words);
    const char *last = command->count ? words[command->count - 1] : "";
    if (!command->count)
        return command->input_file && is_substituted ? standard_input(command) : "";
    if (is_substituted && (output = filter(command)))
        return output;
    if (is_among(*words, " cd pushd ")) {
        change_directory(words[1] ? last : value_of("HOME") ?: UNKNOWN);
    } else if (is_among(*words, " mapfile readarray ")) {
        define(last, standard_input(command));
    } else if (!strcmp(*words, "read")) {
        read_fields(words + 1, command->input ?: UNKNOWN);
    } else if (!is_among(*words, READ_NOTHING)) {
        if (!strcmp(*words, "for") && words[1])
            define(words[1], UNKNOWN);
        if (words[1] && is_among(*words, " cp mv ln ")) /* the last word is made, and not read */
            words[command->count - 1] = NULL;
        notice_program(words);
        notice_words(words + !is_among(base_name(*words), " source . bash sh "));
        if (command->input_file)
            notice_path(command->input_file, "<", (const char *[]){NULL});
    }
    return UNKNOWN;
}

/* What stands in the brackets of NAME=( ... ), as lines. */
static const char *array_of(const char *text)
{
    const char *lines[MOST_WORDS];
    int count = 0;
    while (count < MOST_WORDS && *(text += strspn(text, BLANKS ";|&()<>"))) {
        if (*text == '#')
            text = strchrnul(text, '\n');
        else
            lines[count++] = as_lines(next_word(&text));
    }
    return all_joined(lines, count);
}

/* The cursor is at a `<` or a `>`. Returns the word that will end a here-document, if one begins. */
static const char *redirect(const char **cursor, struct command *command)
{
    const char *sign = *cursor, *at = sign + strspn(sign, "<>&|-"), *target;
    at += strspn(at, " \t");
    bool is_output_of = *at == '(' || !strncmp(at, "<(", 2);
    at += is_output_of && *at == '<';
    target = is_output_of ? bracketed(&at) : next_word(&at);
    *cursor = at;
    if (is_output_of && sign[1] == '(')
        run(target, false);
    else if (is_output_of)
        command->input = output_of(target);
    else if (*sign == '>')
        note_written(target);
    else if (!strncmp(sign, "<<<", 3))
        command->input = target;
    else if (sign[1] == '<')
        return target;
    else
        command->input_file = target;
    return NULL;
}

/* Returns what follows it. It may be another language, so only its words count. */
static const char *here_document(const char *at, const char *end)
{
    for (bool has_ended = false; *at && !has_ended;) {
        const char *line = at + strspn(at, BLANKS);
        at = strchrnul(line, '\n');
        has_ended = !strncmp(line, end, strlen(end)) && strchr(BLANKS, line[strlen(end)]);
        if (!strncmp(line, "export PATH=", 12)) /* for a container */
            run(copy(line, at - line), false);
        for (size_t length; *line != '#' && line < at && !has_ended; line += length + 1) {
            const char *word = copy(line, length = strcspn(line, BLANKS "\"'()=,;`"));
            if (strchr(word, '.') && !has_word(line + length, at - line - length, " w "))
                notice_path(expanded(word), "", (const char *[]){NULL});
        }
    }
    return at;
}

static const char *run(const char *at, bool is_substituted)
{
    static int depth;
    const char *output = UNKNOWN, *document_end = NULL;
    struct command command; /* not zeroed, which would touch all of it */
    command.count = 0, command.input = command.input_file = NULL;
    for (bool goes_on = depth++ < MOST_DEPTH; goes_on && allocate(1);) {
        at += strspn(at, " \t\r");
        if (*at == '#') {
            at = strchrnul(at, '\n');
        } else if (*at == '(') {
            const char *outside = directory;
            run(bracketed(&at), false);
            directory = outside;
        } else if (*at == '<' || *at == '>' || !strncmp(at, "&>", 2)) {
            at += *at == '&';
            document_end = redirect(&at, &command) ?: document_end;
        } else if (strchr("\n;|&)", *at)) {
            bool is_piped = *at == '|' && at[1] != '|';
            command.words[command.count] = NULL;
            if (command.count || command.input_file)
                output = carry_out(&command, is_substituted);
            command.count = 0, command.input = is_piped ? output : NULL, command.input_file = NULL;
            goes_on = *at;
            if (*at == '\n' && document_end)
                at = here_document(at, document_end), document_end = NULL;
            else
                at += *at == '|' && !is_piped ? 2 : 1;
        } else {
            const char *start = at, *word = next_word(&at);
            if (*at == '(' && at[-1] == '=')
                define(copy(word, name_length(word)), array_of(bracketed(&at)));
            else if (command.count < MOST_WORDS && (*word || *start != '\\') && !(*at == '>' && at == start + 1))
                command.words[command.count++] = word;
        }
    }
    depth--;
    return output;
}

const char *output_of(const char *commands)
{
    const char *outside = directory, *output = run(commands, true);
    size_t length = strlen(output);
    directory = outside;
    while (length && strchr("\r\n", output[length - 1]))
        length--;
    return output[length] ? copy(output, length) : output;
}

/* With no arguments the script is sourced, and so its `cd` lasts. The first argument is $0. */
void run_script(const char *text, const char *const *arguments)
{
    static const char *const names[] = {"0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "@"};
    const char *outside = directory, *before[11], *all = "";
    for (int i = 0, given = 0; arguments && i < 11; i++) {
        before[i] = value_of(names[i]);
        define(names[i], i == 10 ? all : arguments[given]);
        if (i && i < 10 && arguments[given])
            all = concatenate(all, *all ? " " : "", arguments[given]);
        given += arguments[given] != NULL;
    }
    run(text, false);
    for (int i = 0; arguments && i < 11; i++)
        define(names[i], before[i]);
    directory = arguments ? outside : directory;
}
