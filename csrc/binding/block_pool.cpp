#include "binding/block_pool.h"

#include <mutex>

#include "cpu/platform.h"

namespace seqext::binding {
namespace {

constexpr size_t kMin = 256 << 10, kLarge = 4 << 20, kMaxCachedBytes = 256 << 20;

class BlockPool {
 public:
  struct Block {
    void* data = nullptr;
    size_t bytes = 0;
  };

  // Never destroyed, since tensors may outlive it at exit.
  static BlockPool& instance() {
    static BlockPool* const blocks = new BlockPool;
    return *blocks;
  }

  // The most recent block that fits with little to spare, or a new one.
  Block acquire(size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (int i = count_; i--;)
      if (blocks_[i].bytes >= bytes && blocks_[i].bytes <= bytes + bytes / 2) return remove(i);
    if (void* data = platform::map_pages(bytes)) return {data, bytes};
    while (count_) unmap(remove(0));
    return {};
  }

  void release(Block block) {
    // Lets the system take the pages if it needs them, which costs too much for a small block.
    if (block.bytes >= kLarge) platform::offer_pages(block.data, block.bytes);
    const std::lock_guard lock(mutex_);
    while (bytes_ + block.bytes > kMaxCachedBytes) unmap(remove(0));
    blocks_[count_++] = block;
    bytes_ += block.bytes;
  }

 private:
  BlockPool() {  // a child process must not inherit the lock from a thread that it doesn't have
    platform::around_fork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); });
  }

  static void unmap(Block block) { platform::unmap_pages(block.data, block.bytes); }

  Block remove(int index) {
    const Block block = blocks_[index];
    std::copy(blocks_ + index + 1, blocks_ + count_--, blocks_ + index);
    bytes_ -= block.bytes;
    return block;
  }

  std::mutex mutex_;
  Block blocks_[kMaxCachedBytes / kMin];  // oldest first
  int count_ = 0;
  size_t bytes_ = 0;
};

}  // namespace

Tensor allocate_pooled_tensor(const Sizes& sizes, int32_t dtype, int element_bytes) {
  int64_t strides[Sizes::kMax];
  const double bytes = sizes.dense_strides(strides) * element_bytes;
  if (bytes < kMin || bytes > kMaxCachedBytes) return {};
  const size_t alignment = bytes < kLarge ? 64 << 10 : 2 << 20;
  const auto block =
      BlockPool::instance().acquire((size_t(bytes) + alignment - 1) / alignment * alignment);
  if (!block.data) return {};
  const auto release_block = [](void* data, void* size) {
    BlockPool::instance().release({data, reinterpret_cast<size_t>(size)});
  };
  AtenTensorHandle handle = nullptr;
  torch_from_blob(block.data, sizes.count, sizes.value, strides, 0, dtype,
                  aoti_torch_device_type_cpu(), -1, &handle, aoti_torch_layout_strided(), nullptr,
                  0, release_block, reinterpret_cast<void*>(block.bytes));
  return Tensor(handle);
}

}  // namespace seqext::binding
