// faulty_disk FILE BYTES mounts a disk in memory over FILE, to be put under a loop device.
// It takes one order on each line of stdin, and answers "ok" when that is in effect. After that word
// come its moments so far, its unflushed sectors, and 1 if it is stalled or else 0. A moment is a
// write or a flush that finds something unflushed.
//
//   fail                  every read, write and flush fails with EIO
//   stall                 they wait, until one of the other two states is ordered
//   stall-after COUNT     it stalls at the moment that follows this many more
//   heal                  they work
//   ignore-flushes        from now on a flush succeeds, and does nothing
//   throttle BYTES        reads and writes share this many bytes a second; 0 lifts the limit
//   operations COUNT      reads, writes and flushes share this many turns a second, in place of that
//   flip POSITION         inverts the lowest bit of this byte
//   forget PERCENT SEED   undoes each unflushed write of a sector, with this chance
//   report                changes nothing
//
// The end of stdin fails all that waits and unmounts FILE, so no stall outlives its test.

#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <err.h>
#include <errno.h>
#include <fuse3/fuse.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <time.h>
#include <unistd.h>

#define SECTOR_BYTES 512
// Like a real one, the volatile cache writes itself out when it is full.
#define CACHE_SECTORS ((64 << 20) / SECTOR_BYTES)
#define BLOCK_BYTES 4096
#define EXT4_SUPERBLOCK_END 2048
#define XFS_UUID_AT 32
#define XFS_UUID_BYTES 16
#define XFS_HEADER_BYTES 64
#define SECOND_NS 1000000000LL

struct overwritten {
    size_t position;
    // It is kept or undone together with the sector that was written after it.
    bool is_tied;
    char bytes[SECTOR_BYTES];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum { HEALTHY, FAILING, STALLED } state;
    char *bytes;
    size_t size;
    // What each write since the last flush replaced, oldest first.
    struct overwritten *undo;
    size_t undo_count;
    bool ignores_flushes;
    size_t moments;
    // Counts down to the moment that stalls. 0 if none is to.
    size_t until_stall;
    // Bytes a second, or operations.
    size_t rate;
    bool counts_operations;
    int64_t busy_until_ns;
} disk = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

// Waits until `length` of the rate has passed, after all that came before them. Holds the lock.
static void take_turn(size_t length) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now_ns = time.tv_sec * SECOND_NS + time.tv_nsec;
    int64_t start_ns = disk.busy_until_ns > now_ns ? disk.busy_until_ns : now_ns;
    disk.busy_until_ns = start_ns + length * SECOND_NS / disk.rate;
    time = (struct timespec){disk.busy_until_ns / SECOND_NS, disk.busy_until_ns % SECOND_NS};
    while (disk.rate &&
           pthread_cond_clockwait(&disk.changed, &disk.lock, CLOCK_MONOTONIC, &time) != ETIMEDOUT) {
    }
}

// Returns whether the operation may go ahead, and if so holds the lock.
static bool admit(size_t length, bool is_change) {
    pthread_mutex_lock(&disk.lock);
    bool is_moment = is_change && disk.undo_count;
    disk.moments += is_moment;
    if (is_moment && disk.until_stall && !--disk.until_stall) {
        disk.state = STALLED;
    }
    if (disk.rate && disk.state == HEALTHY) {
        take_turn(disk.counts_operations ? 1 : length);
    }
    while (disk.state == STALLED) {
        pthread_cond_wait(&disk.changed, &disk.lock);
    }
    if (disk.state == FAILING) {
        pthread_mutex_unlock(&disk.lock);
        return false;
    }
    return true;
}

static size_t within_disk(size_t length, size_t position) {
    size_t left = position < disk.size ? disk.size - position : 0;
    return length < left ? length : left;
}

static int on_getattr(const char *, struct stat *status, struct fuse_file_info *) {
    *status = (struct stat){.st_mode = S_IFREG | 0600, .st_nlink = 1, .st_size = disk.size};
    return 0;
}

static int on_open(const char *, struct fuse_file_info *file) {
    // A page cache between the loop device and this disk would hide every fault.
    file->direct_io = 1;
    return 0;
}

static int on_read(const char *, char *into, size_t length, off_t at, struct fuse_file_info *) {
    length = within_disk(length, at);
    if (!admit(length, false)) {
        return -EIO;
    }
    memcpy(into, disk.bytes + at, length);
    pthread_mutex_unlock(&disk.lock);
    return length;
}

// Whether the sector and the next hold what a file system overwrites in place, and cannot mount if it
// is torn: ext4's superblock, or a block of xfs's metadata, whose header has the file system's id.
static bool is_tied(size_t sector) {
    size_t next = sector + SECTOR_BYTES;
    if (memcmp(disk.bytes, "XFSB", 4)) {
        return next < EXT4_SUPERBLOCK_END;
    }
    const char *block = disk.bytes + sector - sector % BLOCK_BYTES;
    return next % BLOCK_BYTES &&
           memmem(block, XFS_HEADER_BYTES, disk.bytes + XFS_UUID_AT, XFS_UUID_BYTES);
}

static int on_write(const char *, const char *from, size_t length, off_t at, struct fuse_file_info *) {
    length = within_disk(length, at);
    if (!admit(length, true)) {
        return -EIO;
    }
    for (size_t sector = at - at % SECTOR_BYTES; sector < at + length; sector += SECTOR_BYTES) {
        disk.undo_count %= CACHE_SECTORS;
        struct overwritten *old = &disk.undo[disk.undo_count++];
        old->position = sector;
        memcpy(old->bytes, disk.bytes + sector, SECTOR_BYTES);
        size_t start = sector < (size_t)at ? (size_t)at : sector, end = sector + SECTOR_BYTES;
        memcpy(disk.bytes + start, from + start - at, (end < at + length ? end : at + length) - start);
        old->is_tied = end < at + length && is_tied(sector);
    }
    pthread_mutex_unlock(&disk.lock);
    return length;
}

static int on_fsync(const char *, int, struct fuse_file_info *) {
    if (!admit(0, true)) {
        return -EIO;
    }
    if (!disk.ignores_flushes) {
        disk.undo_count = 0;
    }
    pthread_mutex_unlock(&disk.lock);
    return 0;
}

static void forget(size_t percent, unsigned seed) {
    bool forgets = false;
    while (disk.undo_count) {
        struct overwritten *old = &disk.undo[--disk.undo_count];
        forgets = old->is_tied ? forgets : (size_t)rand_r(&seed) % 100 < percent;
        if (forgets) {
            memcpy(disk.bytes + old->position, old->bytes, SECTOR_BYTES);
        }
    }
}

static void obey(const char *order) {
    const char *answer = "ok";
    size_t number;
    unsigned seed;
    pthread_mutex_lock(&disk.lock);
    if (!strcmp(order, "fail\n")) {
        disk.state = FAILING;
        disk.until_stall = 0;
    } else if (!strcmp(order, "stall\n")) {
        disk.state = STALLED;
    } else if (sscanf(order, "stall-after %zu", &number) == 1) {
        disk.until_stall = number + 1;
    } else if (!strcmp(order, "heal\n")) {
        disk.state = HEALTHY;
    } else if (!strcmp(order, "ignore-flushes\n")) {
        disk.ignores_flushes = true;
    } else if (sscanf(order, "throttle %zu", &number) == 1 ||
               sscanf(order, "operations %zu", &number) == 1) {
        disk.rate = number;
        disk.counts_operations = order[0] == 'o';
        disk.busy_until_ns = 0;
    } else if (sscanf(order, "flip %zu", &number) == 1 && number < disk.size) {
        disk.bytes[number] ^= 1;
    } else if (sscanf(order, "forget %zu %u", &number, &seed) == 2) {
        forget(number, seed);
    } else if (strcmp(order, "report\n")) {
        answer = "no such order, or no such position";
    }
    dprintf(STDOUT_FILENO, "%s %zu %zu %d\n", answer, disk.moments, disk.undo_count,
            disk.state == STALLED);
    pthread_cond_broadcast(&disk.changed);
    pthread_mutex_unlock(&disk.lock);
}

static void *serve(void *fuse) {
    fuse_loop_mt(fuse, 0);
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 3 || sscanf(arguments[2], "%zu", &disk.size) != 1 || disk.size % SECTOR_BYTES) {
        errx(2, "usage: faulty_disk FILE BYTES, in whole sectors");
    }
    disk.bytes = calloc(disk.size, 1);
    disk.undo = calloc(CACHE_SECTORS, sizeof *disk.undo);
    if (!disk.bytes || !disk.undo) {
        err(1, "no memory for the disk");
    }
    static const struct fuse_operations operations = {
        .getattr = on_getattr,
        .open = on_open,
        .read = on_read,
        .write = on_write,
        .fsync = on_fsync,
    };
    struct fuse_args options = FUSE_ARGS_INIT(1, arguments);
    struct fuse *fuse = fuse_new(&options, &operations, sizeof operations, NULL);
    pthread_t server;
    if (!fuse || fuse_mount(fuse, arguments[1]) || pthread_create(&server, NULL, serve, fuse)) {
        errx(1, "cannot mount over %s", arguments[1]);
    }
    // A test that has died cannot be answered, and the mount must still go.
    signal(SIGPIPE, SIG_IGN);
    char order[64];
    dprintf(STDOUT_FILENO, "ok\n");
    while (fgets(order, sizeof order, stdin)) {
        obey(order);
    }
    // Force ends the connection now. If this is the last process of its mount namespace, its exit
    // unmounts the file system on this disk, and would wait for its own answer.
    if (umount2(arguments[1], MNT_FORCE | MNT_DETACH)) {
        err(1, "cannot unmount %s", arguments[1]);
    }
    _exit(0);
}
