/* Makes Linux's Unix sockets behave as those of macOS do. `make test-macos` preloads it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int option(int fd, int name) {
    int value = 0;
    socklen_t size = sizeof value;
    getsockopt(fd, SOL_SOCKET, name, &value, &size);
    return value;
}

/* A stream waits for room though asked not to. A datagram never waits: it fails with ENOBUFS. */
ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    if (option(fd, SO_TYPE) == SOCK_STREAM)
        return REAL(sendmsg)(fd, message, flags & ~MSG_DONTWAIT);
    ssize_t sent = REAL(sendmsg)(fd, message, flags | MSG_DONTWAIT);
    if (sent < 0 && errno == EAGAIN)
        errno = ENOBUFS;
    return sent;
}

ssize_t send(int fd, const void *data, size_t size, int flags) {
    struct iovec piece = {(void *)data, size};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    return sendmsg(fd, &message, flags);
}

/* A stream's buffer is 8 KB. */
int socketpair(int domain, int type, int protocol, int ends[2]) {
    int failed = REAL(socketpair)(domain, type, protocol, ends), size = 8192;
    for (int i = 0; i < 2 && !failed && option(ends[i], SO_TYPE) == SOCK_STREAM; i++)
        setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
    return failed;
}

/* By this name Roving knows to keep a socket open until it has been received. */
int uname(struct utsname *names) {
    int failed = REAL(uname)(names);
    strcpy(names->sysname, "Darwin");
    return failed;
}
