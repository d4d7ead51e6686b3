/*
 * Joins a task to its job's view on this node: one mount namespace for all of the job's steps, and a
 * seccomp filter that holds their calls for the listener. The other end is node/staged/joining.py.
 */
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "shim.h"

struct terms {
    uint32_t forbids_setuid, filter_flags; /* with no flags, there is no filter */
    struct sock_filter rules[256];
};

union descriptors {
    char bytes[CMSG_SPACE(2 * sizeof(int))];
    struct cmsghdr header;
};

/* Only root can reach that socket. */
static int connect_to_view(spank_t spank)
{
    uint32_t job_id = 0;
    struct sockaddr_un at = {.sun_family = AF_UNIX};
    spank_get_item(spank, S_JOB_ID, &job_id);
    snprintf(at.sun_path, sizeof at.sun_path, "%s/views/%u.%s", spool, job_id, getenv("SLURMD_NODENAME") ?: "");
    int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (link >= 0 && connect(link, (struct sockaddr *)&at, sizeof at) == 0)
        return link;
    close(link);
    return -1;
}

static void hold_calls(int link, struct terms *terms, size_t length)
{
    struct sock_fprog filter = {(length - offsetof(struct terms, rules)) / sizeof *terms->rules, terms->rules};
    int calls = terms->filter_flags ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, terms->filter_flags, &filter) : -1;
    union descriptors sent = {.header = {CMSG_LEN(sizeof calls), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){".", 1}, .msg_iovlen = 1};
    if (calls >= 0) {
        memcpy(CMSG_DATA(&sent.header), &calls, sizeof calls);
        message.msg_control = &sent, message.msg_controllen = CMSG_SPACE(sizeof calls);
    }
    sendmsg(link, &message, MSG_NOSIGNAL);
    close(calls);
}

bool view_join(spank_t spank, bool enters)
{
    int link = connect_to_view(spank), place[2]; /* the namespace, and its root directory */
    if (link < 0)
        return false;
    struct terms terms;
    union descriptors got;
    struct msghdr message = {.msg_iov = &(struct iovec){&terms, sizeof terms}, .msg_iovlen = 1,
                             .msg_control = &got, .msg_controllen = sizeof got};
    ssize_t length = recvmsg(link, &message, MSG_CMSG_CLOEXEC);
    bool has_joined = length >= (ssize_t)offsetof(struct terms, rules) && CMSG_FIRSTHDR(&message);
    if (has_joined) {
        memcpy(place, CMSG_DATA(&got.header), sizeof place);
        has_joined = !(terms.forbids_setuid && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) &&
                     !(enters && (setns(place[0], CLONE_NEWNS) || fchdir(place[1]) || chroot(".")));
        close(place[0]);
        close(place[1]);
    }
    if (has_joined)
        hold_calls(link, &terms, length);
    close(link);
    return has_joined;
}
