/* Runs the library that effect.py exports on a 16-bit WAV file, in blocks as an audio callback
   would. Each channel has its own state. Usage: effect INPUT.wav OUTPUT.wav */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "overdrive.h"

enum { BLOCK_SIZE = 64 };

static void exit_with_error(const char* path, const char* cause) {
  fprintf(stderr, "%s: %s\n", path, cause);
  exit(1);
}

static size_t read_little_endian(const unsigned char* bytes, int count) {
  size_t value = 0;
  while (count--) value = value << 8 | bytes[count];
  return value;
}

static unsigned char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  unsigned char* bytes = NULL;
  if (!file) exit_with_error(path, strerror(errno));
  for (*size = 0; !feof(file);) {
    if (!(bytes = realloc(bytes, 2 * *size + 4096))) exit_with_error(path, "out of memory");
    *size += fread(bytes + *size, 1, *size + 4096, file);
    if (ferror(file)) exit_with_error(path, strerror(errno));
  }
  fclose(file);
  return bytes;
}

/* `stride` is the number of bytes from one of the channel's samples to the next. */
static void process_channel(void* state, unsigned char* samples, size_t count, size_t stride) {
  float input[BLOCK_SIZE], output[BLOCK_SIZE];
  overdrive_reset_state(state);
  for (size_t first = 0; first < count; first += BLOCK_SIZE) {
    const size_t size = count - first < BLOCK_SIZE ? count - first : BLOCK_SIZE;
    for (size_t i = 0; i < size; ++i)
      input[i] = (int16_t)read_little_endian(samples + (first + i) * stride, 2) / 32767.f;
    overdrive_run(state, input, output, size);
    for (size_t i = 0; i < size; ++i) {
      const unsigned long value = lrintf(32767 * fmaxf(-1, fminf(1, output[i])));
      samples[(first + i) * stride] = value & 255;
      samples[(first + i) * stride + 1] = value >> 8 & 255;
    }
  }
}

int main(int argc, char** argv) {
  if (argc != 3) exit_with_error("usage", "effect INPUT.wav OUTPUT.wav");
  size_t size, offset = 12, channel_count = 0;
  unsigned char* wav = read_file(argv[1], &size);
  if (size < 12 || memcmp(wav, "RIFF", 4) || memcmp(wav + 8, "WAVE", 4))
    exit_with_error(argv[1], "not a WAV file");
  while (offset + 8 <= size && memcmp(wav + offset, "data", 4)) {
    const unsigned char* chunk = wav + offset;
    if (!memcmp(chunk, "fmt ", 4) && offset + 24 <= size && read_little_endian(chunk + 22, 2) == 16)
      channel_count = read_little_endian(chunk + 10, 2);
    offset += 8 + (read_little_endian(chunk + 4, 4) + 1) / 2 * 2;
  }
  if (offset + 8 > size || !channel_count) exit_with_error(argv[1], "no 16-bit samples");
  size_t data_size = read_little_endian(wav + offset + 4, 4);
  if (data_size > size - offset - 8) data_size = size - offset - 8;

  void* state = malloc(overdrive_get_state_size());
  if (!state) exit_with_error(argv[1], "out of memory");
  const size_t stride = 2 * channel_count;
  for (size_t channel = 0; channel < channel_count; ++channel)
    process_channel(state, wav + offset + 8 + 2 * channel, data_size / stride, stride);

  FILE* file = fopen(argv[2], "wb");
  if (!file || fwrite(wav, 1, size, file) != size || fclose(file))
    exit_with_error(argv[2], strerror(errno));
  free(state);
  free(wav);
  return 0;
}
