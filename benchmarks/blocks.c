/* Times blocks of the library that step.py exports. Prints their median and their 99.9th percentile,
   in microseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "effect.h"

enum { BLOCK_SIZE = 64, BLOCK_COUNT = 100000 };

static double get_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare_times(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(void) {
  static double times[BLOCK_COUNT];
  float input[BLOCK_SIZE], output[BLOCK_SIZE];
  void* state = malloc(effect_get_state_size());
  effect_reset_state(state);
  for (int block = 0; block < BLOCK_COUNT; ++block) {
    for (int i = 0; i < BLOCK_SIZE; ++i) input[i] = 2.f * rand() / RAND_MAX - 1;
    const double start = get_microseconds();
    effect_run(state, input, output, BLOCK_SIZE);
    times[block] = get_microseconds() - start;
  }
  qsort(times, BLOCK_COUNT, sizeof *times, compare_times);
  printf("%.2f %.2f\n", times[BLOCK_COUNT / 2], times[BLOCK_COUNT - BLOCK_COUNT / 1000]);
  free(state);
  return 0;
}
