/* Preloaded into the agent: its wall clock is off by the seconds in the file CHAOS_CLOCK.
 *
 * The kernel's clock stays as it is, so deadlines on the wall clock are turned back before the
 * kernel sees them. gRPC waits with bare futexes, which is why libfaketime will not do.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) static __typeof__(name) *real; if (!real) real = dlsym(RTLD_NEXT, #name)
#define WALL_CLOCK_FROM 1000000000 /* no machine has been up for so many seconds */

static int64_t none;
static volatile int64_t *offset = &none;

__attribute__((constructor)) static void map_offset(void) {
  int file = open(getenv("CHAOS_CLOCK"), O_RDONLY);
  offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
  if (offset == MAP_FAILED) abort();
  close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
  REAL(clock_gettime);
  int failed = real(clock, now);
  if (!failed && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) now->tv_sec += *offset;
  return failed;
}

int gettimeofday(struct timeval *now, void *zone) {
  struct timespec exact;
  clock_gettime(CLOCK_REALTIME, &exact);
  TIMESPEC_TO_TIMEVAL(now, &exact);
  return 0;
}

time_t time(time_t *copy) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return copy ? *copy = now.tv_sec : now.tv_sec;
}

static struct timespec for_kernel(struct timespec deadline) {
  if (deadline.tv_sec > WALL_CLOCK_FROM && deadline.tv_sec < INT32_MAX) deadline.tv_sec -= *offset;
  return deadline;
}

int pthread_cond_timedwait(pthread_cond_t *cond, pthread_mutex_t *lock, const struct timespec *end) {
  REAL(pthread_cond_timedwait);
  struct timespec deadline = for_kernel(*end);
  return real(cond, lock, &deadline);
}

long syscall(long number, ...) {
  REAL(syscall);
  long word[6];
  struct timespec deadline;
  va_list words;
  va_start(words, number);
  for (int i = 0; i < 6; i++) word[i] = va_arg(words, long);
  va_end(words);
  if (number == SYS_futex && word[1] & FUTEX_CLOCK_REALTIME && word[3]) {
    deadline = for_kernel(*(struct timespec *)word[3]);
    word[3] = (long)&deadline;
  }
  return real(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
