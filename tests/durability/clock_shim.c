// Preloaded into the broker, this gives it a wall clock of the test's choosing. The file that
// CLOCK_SHIM_FILE names holds two integers: seconds to add, and whether the clock is synchronised.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/timex.h>
#include <time.h>
#include <unistd.h>

static const volatile struct {
    int64_t step_s, is_synchronised;
} *shim;

__attribute__((constructor)) static void map_file(void) {
    int file = open(getenv("CLOCK_SHIM_FILE"), O_RDONLY);
    shim = mmap(NULL, sizeof *shim, PROT_READ, MAP_SHARED, file, 0);
    if (shim == MAP_FAILED)
        abort();
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (shim && result == 0 && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        time->tv_sec += shim->step_s;
    return result;
}

int adjtimex(struct timex *state) {
    state->status = shim->is_synchronised ? 0 : STA_UNSYNC;
    return shim->is_synchronised ? TIME_OK : TIME_ERROR;
}
