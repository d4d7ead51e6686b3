/* Shortens a called file to what may bear on memory, so that little text goes through slurmctld. */
#define _GNU_SOURCE
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "reading.h"

/* The start of a long file names its libraries. */
#define START_BYTES 500
/* A longer line, as of JSON with no line breaks, is taken a few values at a time. */
#define PIECE_BYTES 100
#define MOST_DIGITS 12
#define DIGEST_BYTES 24

/* The length of a line without its `#` comment. */
size_t before_comment(const char *line)
{
    size_t length = strcspn(line, "#\r\n");
    while (line[length] == '#' && length && !isblank((unsigned char)line[length - 1]))
        length += 1 + strcspn(line + length + 1, "#\r\n");
    return length;
}

/* Its lines, less blanks at their ends and `#` comments. One cannot be taken for a file's heading. */
const char *without_comments(const char *text, bool keeps_hash_lines)
{
    char *kept = allocate(strlen(text) + 2), *end = kept;
    if (!kept)
        return "";
    for (const char *next; *(text += strspn(text, BLANKS)); text = next) {
        next = text + strcspn(text, "\r\n");
        const char *stop = keeps_hash_lines ? next : text + before_comment(text);
        while (stop > text && isblank((unsigned char)stop[-1]))
            stop--;
        if (stop > text && strncmp(text, "==> ", 4))
            *(end = mempcpy(end, text, stop - text)) = '\n', end++;
    }
    *end = '\0';
    return kept;
}

static size_t piece_length(const char *text)
{
    size_t most = strnlen(text, PIECE_BYTES);
    const char *end = memchr(text, '\n', most) ?: memrchr(text, ',', most) ?: memrchr(text, ' ', most);
    return end ? (size_t)(end - text) + 1 : strcspn(text, ", \n") + 1;
}

/* Without this piece, the service could not tell that the next one begins with a secret. */
static bool may_name_a_secret(const char *piece, size_t length)
{
    bool is_whole = piece[length - 1] == '\n' && length > 1 && !strchr("\\,:=(|>", piece[length - 2]);
    return !is_whole && has_word(piece, length, CREDENTIAL_WORDS "pass pwd p u user bearer login ");
}

/*
 * How likely a piece is to set a size: the digits of its largest number that stands alone, or 0. Rows
 * of numbers, such as coordinates, count for less than a name with a value.
 */
static int weight(const char *text, size_t length)
{
    int most = 0, numbers = 0;
    bool has_name = false;
    for (size_t i = 0, span; i < length; i += span ?: 1) {
        span = name_length(text + i);
        has_name |= span && !isdigit((unsigned char)text[i]);
        if (!isdigit((unsigned char)text[i]) || (i && !strchr(" \t=:,([{\"'*<^-", text[i - 1])))
            continue;
        const char *after = text + i + strspn(text + i, "0123456789_");
        int digits = after - text - i;
        after += strspn(after, ".0123456789");
        if (*after && strchr("eEdD^", *after))
            digits += strtol(after + 1, (char **)&after, 10) % 100;
        else if ((*after && strchr("kKMGT", *after)) || !strncmp(after, "**", 2) || !strncmp(after, " <<", 3))
            digits += 6;
        if (name_length(after) <= 3)
            most = digits > most ? digits : most, numbers++;
        span = after - text - i;
    }
    if (length > PIECE_BYTES || !has_name)
        return 0;
    most = numbers > 2 && !memchr(text, ':', length) && !memchr(text, '=', length) ? 1 : most;
    return most < MOST_DIGITS ? most : MOST_DIGITS;
}

/*
 * All of the text if it fits. Or else its start, its pieces with the largest numbers, and a digest of
 * the rest, so that any edit shows, except to a seed. The text ends in a newline.
 */
size_t excerpt(const char *text, char *out, size_t room)
{
    size_t size = strlen(text), start = 0, bytes_at[MOST_DIGITS + 1] = {0}, length;
    if (size <= room)
        return (char *)mempcpy(out, text, size) - out;
    while (start + (length = piece_length(text + start)) <= START_BYTES)
        start += length;
    char *end = mempcpy(out, text, start);
    for (const char *at = text + start; *at; at += length)
        length = piece_length(at), bytes_at[weight(at, length)] += length;
    /* Pieces of the least weight that is kept share what the heavier ones leave. */
    size_t left = room - start - DIGEST_BYTES;
    int least = MOST_DIGITS;
    while (least > 1 && bytes_at[least] <= left)
        left -= bytes_at[least--];
    bool keeps_least = bytes_at[least] <= left || least > 1;
    unsigned long long hash = 0xcbf29ce484222325; /* FNV-1a */
    for (const char *at = text + start, *dropped = NULL; *at; at += length) {
        int its = weight(at, length = piece_length(at));
        if (its >= least && dropped && may_name_a_secret(dropped, at - dropped))
            its = 0;
        dropped = NULL;
        if (its > least || (its == least && keeps_least && length <= left)) {
            end = mempcpy(end, at, length);
            left -= its == least ? length : 0;
            continue;
        }
        dropped = at;
        bool is_seed = memmem(at, length, "seed", 4) || memmem(at, length, "SEED", 4);
        for (size_t i = 0; i < length; i++)
            if (!is_seed || !isdigit((unsigned char)at[i]))
                hash = (hash ^ (unsigned char)at[i]) * 0x100000001b3;
    }
    return end - out + sprintf(end, "\n... x%016llx\n", hash);
}
