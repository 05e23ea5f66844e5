// Kernels are compiled with -fsanitize=thread but linked with these hooks in place of its runtime,
// so that each of their loads and stores comes here first. Two accesses race if one writes and no
// chain of barriers, releases and acquires orders them, whichever way this schedule happened to go.
#include <array>
#include <unordered_map>

#include "emulator.h"

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];  // of this library

namespace emulator {
namespace {

struct Region {
  const void* data;
  size_t bytes;
  bool writable;
};
std::vector<Region> regions;

constexpr uintptr_t kPageBytes = 256;
std::unordered_map<uintptr_t, std::array<Shadow, kPageBytes / 2>> pages;

bool inside(const void* data, size_t bytes, const void* start, size_t size) {
  const uintptr_t offset = uintptr_t(data) - uintptr_t(start);
  return offset < size && bytes <= size - offset;
}

const Region* find_region(const void* data, size_t bytes) {
  for (const Region& region : regions)
    if (inside(data, bytes, region.data, region.bytes)) return &region;
  return nullptr;
}

bool ordered(Access earlier) {
  if (!earlier.thread || earlier.thread == current->now.thread) return true;
  const uint32_t thread = earlier.thread - wave.first_thread;
  return thread < wave.fibers.size() &&
         earlier.epoch < (*current->known)[wave.fibers[thread]->block->place];
}

void touch(Shadow* shadow, size_t bytes, bool write, const char* where) {
  for (Shadow* end = shadow + (bytes + 1) / 2; shadow < end; ++shadow) {
    if (!ordered(shadow->write) ||
        (write && !(ordered(shadow->reads[0]) && ordered(shadow->reads[1]))))
      fault(std::string("race in ") + where + " memory");
    if (write) {
      *shadow = {current->now, {}};
    } else {
      if (shadow->reads[0].thread != current->now.thread) shadow->reads[1] = shadow->reads[0];
      shadow->reads[0] = current->now;
    }
  }
}

bool access_shared(const void* data, size_t bytes, bool write, Block& block) {
  if (!inside(data, bytes, block.shared.data(), wave.shared_bytes)) return false;
  if (&block != current->block && !(block.started && block.running))
    fault("race with the start or end of another block");
  touch(&block.shadow[(uintptr_t(data) - uintptr_t(block.shared.data())) / 2], bytes, write,
        "shared");
  return true;
}

void access(const void* data, size_t bytes, bool write) {
  if (!current || inside(data, bytes, current->stack, Fiber::kStackBytes)) return;
  if (!write && inside(data, bytes, __ehdr_start, _end - __ehdr_start)) return;
  if (uintptr_t(data) % bytes) fault("misaligned access of " + std::to_string(bytes) + " bytes");
  if (access_shared(data, bytes, write, *current->block)) return;
  if (const Region* region = find_region(data, bytes)) {
    if (write && !region->writable) fault("out of bounds: a write to an argument");
    if (region->writable)
      touch(&pages[uintptr_t(data) / kPageBytes][uintptr_t(data) % kPageBytes / 2], bytes, write,
            "global");
    return;
  }
  if (wave.is_cluster)
    for (Block& block : wave.blocks)
      if (access_shared(data, bytes, write, block)) return;
  fault(std::string("out of bounds: a ") + (write ? "write" : "read") + " of " +
        std::to_string(bytes) + " bytes");
}

}  // namespace

void add_region(const void* data, size_t bytes, bool writable) {
  for (const Region& region : regions)
    if (region.data == data && region.writable) return;
  regions.push_back({data, bytes, writable});
}

bool in_region(const void* data, size_t bytes, bool write) {
  const Region* region = find_region(data, bytes);
  return region && (region->writable || !write);
}

void forget_regions() { regions.clear(); }
void forget_accesses() { pages.clear(); }

}  // namespace emulator

#define HOOKS(bytes)                                                                   \
  extern "C" void __tsan_read##bytes(void* at) { emulator::access(at, bytes, false); } \
  extern "C" void __tsan_write##bytes(void* at) { emulator::access(at, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
extern "C" void __tsan_read_range(void* at, size_t bytes) { emulator::access(at, bytes, false); }
extern "C" void __tsan_write_range(void* at, size_t bytes) { emulator::access(at, bytes, true); }
extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void*, void*) {}
