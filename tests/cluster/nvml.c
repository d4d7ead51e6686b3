/*
 * Stands in for libnvidia-ml.so.1: card 0 is plain, and card 1 has two MIG instances.
 * A process holds memory by writing "PID MB" to a file named USES/DEVICE.anything.
 * Each time that it is listed, a line is added there.
 * -DLONG_RECORDS lists processes as some R535 drivers do.
 */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdint.h>

enum { SUCCESS, UNINITIALIZED, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE, NO_DRIVER = 9 };
enum { PLAIN = 1, SPLIT, FIRST_INSTANCE, SECOND_INSTANCE };

struct process {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
#ifdef LONG_RECORDS
    unsigned long long protected;
#endif
};

/* For a test in the same process to read, and to set. */
int clients, is_resetting;

int nvmlInitWithFlags(unsigned flags) { return is_resetting ? NO_DRIVER : (clients++, SUCCESS); }
int nvmlShutdown(void) { return clients ? (clients--, SUCCESS) : UNINITIALIZED; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, clients ? SUCCESS : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *card) { return *card = index + 1, SUCCESS; }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t card, unsigned *count) { return *count = 7, SUCCESS; }

int nvmlDeviceGetMigMode(intptr_t card, unsigned *current, unsigned *pending)
{
    *current = *pending = 1;
    return card == SPLIT ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t card, unsigned index, intptr_t *instance)
{
    *instance = FIRST_INSTANCE + index / 2;
    return index == 0 || index == 2 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetUUID(intptr_t device, char *uuid, unsigned size)
{
    snprintf(uuid, size, "%s-%d", device > SPLIT ? "MIG" : "GPU", (int)device);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(intptr_t device, unsigned long long total_free_used[3])
{
    total_free_used[0] = (device > SPLIT ? 20ULL : 80ULL) << 30;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(intptr_t device, unsigned gpu_and_memory[2])
{
    gpu_and_memory[0] = 40;
    return device == PLAIN ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, unsigned *count, struct process *list)
{
    char pattern[4096];
    glob_t files = {0};
    unsigned found = 0, room = list ? *count : 0;
    snprintf(pattern, sizeof pattern, USES "/%d.*", (int)device);
    glob(pattern, 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        struct process process = {0};
        FILE *file = fopen(files.gl_pathv[i], "r+");
        if (file && fscanf(file, "%u %llu", &process.pid, &process.used) == 2 && !kill(process.pid, 0)) {
            process.used = process.used ? process.used << 20 : -1ULL; /* "not available" */
            if (found++ < room) {
                list[found - 1] = process;
                fseek(file, 0, SEEK_END);
                fputs("seen\n", file);
            }
        }
        if (file)
            fclose(file);
    }
    globfree(&files);
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}
