#if defined(__APPLE__)  // it has ucontext only for those who ask, and calls it deprecated
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

#include "cpu/fiber.h"

#include "cpu/platform.h"
#include "errors.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <signal.h>
#include <ucontext.h>
#endif

namespace seqext::platform {
namespace {

constexpr int64_t kStackBytes = 1 << 20;  // only the pages in use take memory
constexpr const char* kNoStack = "seqext: out of memory: can't allocate a worker's stack";
thread_local Fiber* resumed = nullptr;

}  // namespace

void Fiber::serve() {
  for (Fiber& self = *resumed;; self.suspend()) {
    self.function_(self.argument_);
    self.function_ = nullptr;
  }
}

#if defined(_WIN32)

struct Fiber::System {
  void *own = nullptr, *caller = nullptr;
};

Fiber::Fiber() : system_(std::make_unique<System>()) {
  system_->own =
      CreateFiberEx(0, kStackBytes, FIBER_FLAG_FLOAT_SWITCH, [](void*) { serve(); }, nullptr);
  if (!system_->own) throw OutOfMemory(kNoStack);
}

Fiber::~Fiber() { DeleteFiber(system_->own); }

bool Fiber::resume() {
  // Only a fiber can switch to another, so the thread is one for the while.
  const bool converts = !IsThreadAFiber();
  system_->caller =
      converts ? ConvertThreadToFiberEx(nullptr, FIBER_FLAG_FLOAT_SWITCH) : GetCurrentFiber();
  if (!system_->caller) throw OutOfMemory(kNoStack);
  resumed = this;
  SwitchToFiber(system_->own);
  if (converts) ConvertFiberToThread();
  return !function_;
}

void Fiber::suspend() { SwitchToFiber(system_->caller); }

#else

struct Fiber::System {
  ucontext_t own, caller;
  void* stack;
};

Fiber::Fiber() : system_(std::make_unique<System>()) {
  if (!(system_->stack = map_pages(kStackBytes))) throw OutOfMemory(kNoStack);
  getcontext(&system_->own);
  system_->own.uc_stack.ss_sp = system_->stack, system_->own.uc_stack.ss_size = kStackBytes;
  makecontext(&system_->own, &serve, 0);
}

Fiber::~Fiber() { unmap_pages(system_->stack, kStackBytes); }

bool Fiber::resume() {
  resumed = this;
  swapcontext(&system_->caller, &system_->own);
  return !function_;
}

void Fiber::suspend() { swapcontext(&system_->own, &system_->caller); }

#endif

void Fiber::assign(void (*function)(void*), void* argument) {
  function_ = function, argument_ = argument;
#if !defined(_WIN32)
  // swapcontext installs the context's signal mask, which is otherwise that of an earlier call.
  pthread_sigmask(SIG_BLOCK, nullptr, &system_->own.uc_sigmask);
#endif
}

}  // namespace seqext::platform
