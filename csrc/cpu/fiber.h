// A stack of its own, on which a function can stop halfway and later go on.
#pragma once

#include <memory>

namespace seqext::platform {

class Fiber {
 public:
  Fiber();
  ~Fiber();

  // What the next `resume` starts. The last function must have returned, and this mustn't throw.
  void assign(void (*function)(void*), void* argument);
  // Runs the function until it suspends or returns, and tells whether it has returned.
  bool resume();
  // From inside the function.
  void suspend();

 private:
  struct System;
  static void serve();

  const std::unique_ptr<System> system_;
  void (*function_)(void*) = nullptr;
  void* argument_ = nullptr;
};

}  // namespace seqext::platform
