/* Links two exported libraries, and writes their outputs. Usage: driver BLOCK_SIZE

   stdin has the enhancer's frames. stdout gets its masks, and then the sampler's tokens. Two threads
   must reproduce those masks from states of their own. With -DSTRICT, Linux instead kills the
   process at any system call but read, write and exit, and nothing may allocate. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef STRICT
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#endif

#include "enhancer.h"
#include "sampler.h"

enum { STEP_COUNT = 150, BINS = 37, UNITS = 24 };

static float frames[STEP_COUNT][BINS], masks[3][STEP_COUNT][BINS], states[STEP_COUNT][UNITS];
static int64_t tokens[STEP_COUNT];
static bool flags[STEP_COUNT];
static size_t block_size;
static void* enhancer_states[3];

static void* run_enhancer(void* argument) {
  const size_t index = (size_t)argument;
  enhancer_reset_state(enhancer_states[index]);
  enhancer_run(enhancer_states[index], NULL, NULL, 0);
  for (size_t t = 0; t < STEP_COUNT; t += block_size) {
    const size_t count = STEP_COUNT - t < block_size ? STEP_COUNT - t : block_size;
    enhancer_run(enhancer_states[index], frames[t], masks[index][t], count);
  }
  return NULL;
}

int main(int argc, char** argv) {
  if (argc != 2 || fread(frames, sizeof frames, 1, stdin) != 1) return 2;
  block_size = atoi(argv[1]);
  for (int i = 0; i < 3; ++i) enhancer_states[i] = malloc(enhancer_get_state_size());
  void* sampler_state = malloc(sampler_get_state_size());
#ifdef STRICT
  const size_t allocated_bytes = mallinfo2().uordblks;
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) return 77;
#endif
  run_enhancer(0);
  sampler_reset_state(sampler_state);
  for (size_t t = 0; t < STEP_COUNT; t += 50)
    sampler_run(sampler_state, tokens + t, states[t], flags + t, 50);
  if (write(1, masks[0], sizeof masks[0]) < 0 || write(1, tokens, sizeof tokens) < 0) return 3;
#ifdef STRICT
  syscall(SYS_exit, mallinfo2().uordblks != allocated_bytes);
#endif
  pthread_t threads[2];
  for (size_t i = 0; i < 2; ++i) pthread_create(&threads[i], NULL, run_enhancer, (void*)(i + 1));
  for (size_t i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
  for (int i = 0; i < 3; ++i) free(enhancer_states[i]);
  free(sampler_state);
  return memcmp(masks[0], masks[1], sizeof masks[0]) || memcmp(masks[0], masks[2], sizeof masks[0]);
}
