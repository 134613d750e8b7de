// A library for LD_PRELOAD that pauses or fails one process's Nth change to its data directory.
// The test steers it through the file $FAULTY_DISK/control, which both map. The data directory is $FAULTY_DISK/data.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOW, FAILING, FAILING_ONCE };

static volatile struct {
    int pid;     // The process that is watched, or 0.
    int fault;   // What happens at the target.
    int target;  // The index of a step, or -1.
    int count;   // How many steps have begun.
    char steps[256][96];
} *control;

static char data[PATH_MAX];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void map_control(void) {
    char path[PATH_MAX];
    snprintf(data, sizeof data, "%s/data/", getenv("FAULTY_DISK"));
    snprintf(path, sizeof path, "%s/control", getenv("FAULTY_DISK"));
    int fd = open(path, O_RDWR);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (control == MAP_FAILED) abort();
    close(fd);
}

static int is_watched(void) { return control && control->pid == getpid(); }

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

// Counts the call as a step, pauses it if that is asked for, and returns whether it has to fail.
static int fails(const char *call, const char *path) {
    if (!is_watched() || !starts_with(path, data)) return 0;
    const char *name = path + strlen(data);
    if (!starts_with(name, "arrays") && !starts_with(name, "jobs") && !starts_with(name, "models") &&
        !starts_with(name, "gpujobs.sqlite"))
        return 0;

    char step[96];
    snprintf(step, sizeof step, "%s %s", call, name);
    pthread_mutex_lock(&lock);
    int index = control->count;
    // SQLite writes a transaction to its log in many small pieces, which count as one step.
    int is_new = !index || strcmp(step, "write gpujobs.sqlite-wal") || strcmp(step, (char *)control->steps[index - 1]);
    if (is_new && index < 256) {
        strcpy((char *)control->steps[index], step);
        control->count++;
    }
    pthread_mutex_unlock(&lock);

    if (control->target < 0 || control->count <= control->target) return 0;
    int is_target = is_new && index == control->target;
    while (is_target && control->fault == SLOW && control->target >= 0) usleep(1000);
    // A failing disk still lets later files be deleted, since deleting the wrong one is how data would be lost.
    if (is_target ? control->fault != SLOW : control->fault == FAILING && strcmp(call, "unlink")) {
        errno = EIO;
        return 1;
    }
    return 0;
}

static int fails_on(const char *call, int fd) {
    if (!is_watched()) return 0;
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

ssize_t write(int fd, const void *bytes, size_t size) {
    return fails_on("write", fd) ? -1 : REAL(write)(fd, bytes, size);
}
ssize_t pwrite(int fd, const void *bytes, size_t size, off_t at) {
    return fails_on("write", fd) ? -1 : REAL(pwrite)(fd, bytes, size, at);
}
ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t at) {
    return fails_on("write", fd) ? -1 : REAL(pwrite64)(fd, bytes, size, at);
}
int ftruncate64(int fd, off64_t size) { return fails_on("truncate", fd) ? -1 : REAL(ftruncate64)(fd, size); }
int fsync(int fd) { return fails_on("sync", fd) ? -1 : REAL(fsync)(fd); }
int fdatasync(int fd) { return fails_on("sync", fd) ? -1 : REAL(fdatasync)(fd); }
int unlink(const char *path) { return !access(path, F_OK) && fails("unlink", path) ? -1 : REAL(unlink)(path); }
int link(const char *from, const char *to) { return fails("link", to) ? -1 : REAL(link)(from, to); }
int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return fails("link", to) ? -1 : REAL(linkat)(from_folder, from, to_folder, to, flags);
}
