/* The arguments of the sbatch or srun that has loaded us, which SPANK does not show. */
#define _GNU_SOURCE
#include <string.h>
#include <strings.h>

#include "shim.h"

#ifndef __GLIBC__
#error "the plugin needs glibc"
#endif

char **command_line = (char *[]){NULL};

/* glibc passes these to a library's constructors. Reading /proc instead would slow sbatch by 2%. */
__attribute__((constructor)) static void keep_command_line(int argc, char **argv)
{
    if (argc > 0 && argv)
        command_line = argv + 1;
}

bool has_option(const char *option, const char *least, const char *start)
{
    for (char **argument = command_line; *argument; argument++) {
        size_t length = strcspn(*argument, "=");
        if (length < strlen(least) || strncmp(*argument, option, length))
            continue;
        const char *value = (*argument)[length] ? *argument + length + 1 : argument[1];
        if (value && !strncasecmp(value, start, strlen(start)))
            return true;
    }
    return false;
}

const char *option_value(const char *option, const char *least, const char *letter)
{
    for (char **argument = command_line; *argument; argument++) {
        size_t length = strcspn(*argument, "=");
        if (!strncmp(*argument, letter, 2))
            return (*argument)[2] ? *argument + 2 : argument[1];
        if (length >= strlen(least) && !strncmp(*argument, option, length))
            return (*argument)[length] ? *argument + length + 1 : argument[1];
    }
    return NULL;
}
