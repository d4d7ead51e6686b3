/* All that sbatch's thread does to the file system: it looks at paths, adds up sizes and reads text. */
#define _GNU_SOURCE
#include <ctype.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reading.h"

#define MOST_LOOKS 2048
/* The most matches of one pattern that are measured. The rest are estimated from these. */
#define MOST_MATCHES 128
#define TEXT_BYTES (4 << 20)
/* A pass whose inputs belong to every task of an array. */
#define SHARED -1

const char *directory = ".";
long long input_bytes;
static struct file files[MOST_LOOKS];
static int file_count, passes, pass;

void paths_begin_pass(bool is_shared)
{
    pass = is_shared ? SHARED : ++passes;
    input_bytes = 0;
}

bool paths_are_used_up(void)
{
    return file_count == MOST_LOOKS;
}

const char *located(const char *path)
{
    while (!strncmp(path, "./", 2))
        path += 2;
    return *path == '/' ? path : concatenate(directory, "/", path);
}

/* As `cd` does it: `..` drops a name, even of a folder that the job has yet to make. */
const char *without_dots(const char *path)
{
    const char *reached = *path == '/' ? "" : directory;
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        const char *name = copy(path, length = strcspn(path, "/"));
        if (!strcmp(name, "..") && strchr(reached, '/'))
            reached = copy(reached, base_name(reached) - 1 - reached);
        else if (strcmp(name, "."))
            reached = concatenate(reached, "/", name);
    }
    return reached;
}

void change_directory(const char *path)
{
    if (!strchr(path, '*') && *path != '-' && strlen(path) < PATH_MAX)
        directory = without_dots(path);
}

static bool is_installed(const char *path)
{
    const char *top = copy(path, 1 + strcspn(path + 1, "/"));
    return is_among(top, " /bin /sbin /lib /lib64 /usr /etc /proc /sys ") || strstr(path, "-packages/") ||
           strstr(path, "/profile.d/") || (!strcmp(top, "/dev") && strncmp(path, "/dev/shm/", 9));
}

struct file *look_at(const char *path)
{
    unsigned long long hash = 0xcbf29ce484222325; /* FNV-1a */
    for (const char *at = path; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 0x100000001b3;
    struct file *file = files, *first = files;
    while (file < files + file_count && file->path_hash != hash)
        file++;
    struct stat status;
    if (file == files + file_count) {
        if (paths_are_used_up() || *path != '/' || strchr(path, '*') || is_installed(path))
            return NULL;
        files[file_count++].path_hash = hash;
        if (stat(path, &status) == 0)
            *file = (struct file){.path_hash = hash, .device = status.st_dev, .inode = status.st_ino,
                                  .mode = status.st_mode, .size = status.st_size};
    }
    if (!S_ISREG(file->mode))
        return NULL;
    while (first->inode != file->inode || first->device != file->device) /* it may have several names */
        first++;
    return first;
}

/* Whether the text has one of these words, or its plural, in any case. Any other sign ends a word. */
bool has_word(const char *text, size_t length, const char *list)
{
    char word[16];
    size_t used = 0;
    for (size_t i = 0; i <= length; i++) {
        if (i < length && isalpha((unsigned char)text[i])) {
            word[used < sizeof word - 1 ? used++ : used - 1] = tolower((unsigned char)text[i]);
        } else if (used) {
            word[used - (used > 1 && word[used - 1] == 's')] = '\0';
            if (is_among(word, list))
                return true;
            used = 0;
        }
    }
    return false;
}

/* Not if it is hidden, or in a hidden folder other than the job's own, or named like a credential. */
bool may_be_read(const char *path)
{
    const char *base = base_name(path), *suffix = strrchr(base, '.') ?: "";
    size_t shared = 0;
    while (path[shared] && path[shared] == directory[shared])
        shared++;
    while (shared && (path[shared] != '/' || !strchr("/", directory[shared])))
        shared--;
    for (const char *dot = path + shared; (dot = strstr(dot, "/.")); dot++)
        if (dot[2] != '/' && strncmp(dot, "/../", 4) && !is_among(dot + 1, " .command.sh .command.run .command.stage "))
            return false;
    return strcmp(suffix, ".env") && !has_word(base, strlen(base), CREDENTIAL_WORDS) && !is_installed(path) &&
           !strstr(path, "/secrets/") && !strstr(path, "/credentials/");
}

/* A link, to the file or to a folder on the way, is judged by its target too. */
static int open_allowed(const char *path)
{
    int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY; /* it may have become a FIFO */
    char target[PATH_MAX];
    if (!may_be_read(path))
        return -1;
    size_t folder = strlen(directory);
    bool is_beside = !strncmp(path, directory, folder) && base_name(path) == path + folder + 1;
    int fd = is_beside ? open(path, flags | O_NOFOLLOW) : -1;
    return fd < 0 && realpath(path, target) && may_be_read(target) ? open(target, flags) : fd;
}

/* NULL for a file that is long, binary or a credential. */
const char *text_of(struct file *file, const char *path)
{
    static char texts[TEXT_BYTES];
    static size_t used;
    if (!sends_called || file->was_opened || file->size > FILE_BYTES || (size_t)file->size >= TEXT_BYTES - used)
        return file->text;
    file->was_opened = true;
    int fd = open_allowed(path);
    char *text = texts + used;
    ssize_t length = fd < 0 ? -1 : pread(fd, text, file->size, 0);
    if (fd >= 0)
        close(fd);
    if (length < 0)
        return NULL;
    used += length + 1;
    if (strlen(text) == (size_t)length && !strstr(text, "PRIVATE KEY"))
        file->text = text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3);
    return file->text;
}

/* A pattern for directories could walk a whole file system, or fill our stack. */
static bool find_matches(const char *pattern, int flags, glob_t *matches)
{
    return strlen(pattern) < PATH_MAX && strpbrk(pattern, "*?[\\") > strrchr(pattern, '/') &&
           !is_installed(pattern) && !paths_are_used_up() && glob(pattern, flags, NULL, matches) == 0;
}

/* As lines, in order, and spelled as the pattern is. */
const char *matches_of(const char *pattern)
{
    glob_t matches;
    const char *full = located(pattern);
    if (!find_matches(full, 0, &matches))
        return UNKNOWN "\n";
    size_t size = 1, folder = strlen(full) - strlen(pattern);
    folder = strncmp(pattern, "./", 2) ? folder : 0;
    for (size_t i = 0; i < matches.gl_pathc; i++)
        size += strlen(matches.gl_pathv[i]) + 1;
    char *lines = allocate(size), *end = lines;
    for (size_t i = 0; lines && i < matches.gl_pathc; i++)
        end = stpcpy(stpcpy(end, matches.gl_pathv[i] + folder), "\n");
    globfree(&matches);
    return lines ?: UNKNOWN;
}

/* 0 for all but a regular file that is not counted yet. */
static long long new_size(const char *path)
{
    struct file *file = look_at(path);
    if (!file || file->counted_in == pass || file->counted_in == SHARED || (pass == SHARED && file->counted_in))
        return 0;
    file->counted_in = pass;
    return file->size;
}

/* A pattern names all of its matches. An unknown variable picks one, so the largest counts. */
void count_input(const char *path)
{
    const char *base = base_name(path);
    if (!base[strspn(base, "?*.")] || is_among(strrchr(base, '.') ?: "", " .sif .simg .img .sqsh .jar "))
        return;
    glob_t matches;
    if (!strchr(path, '*') || !find_matches(located(path), GLOB_NOSORT, &matches)) {
        input_bytes += new_size(located(path));
        return;
    }
    long long sum = 0, largest = 0;
    size_t step = matches.gl_pathc / MOST_MATCHES + 1, looked_at = 0;
    for (size_t i = 0; i < matches.gl_pathc; i += step, looked_at++) {
        bool is_one = strstr(path, UNKNOWN);
        struct file *file = is_one ? look_at(matches.gl_pathv[i]) : NULL;
        sum += is_one ? 0 : new_size(matches.gl_pathv[i]);
        largest = file && file->size > largest ? file->size : largest;
    }
    input_bytes += largest + (long long)((double)sum / looked_at * matches.gl_pathc);
    globfree(&matches);
}
