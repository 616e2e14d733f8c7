#include "runtime/cpu/threads.h"

#include <pthread.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/environment.h"

namespace millpond::cpu {
namespace {

struct Loop {
  std::int64_t next, end, share;
  void (*body)(std::int64_t, std::int64_t, void*);
  void* state;
};

// Runs one loop at a time. The caller takes shares of it too, so it needs no helper to make progress.
class Pool {
 public:
  void run(const Loop& loop) {
    std::unique_lock lock(mutex_);
    if (is_busy_) {
      lock.unlock();
      return loop.body(loop.next, loop.end, loop.state);
    }
    is_busy_ = true;
    loop_ = loop;
    const auto wanted = static_cast<int>(ceil_div(loop.end - loop.next, loop.share)) - 1;
    hire(wanted);
    for (int helper = 0; helper < wanted; ++helper) has_work_.notify_one();
    take_shares(lock);
    is_done_.wait(lock, [&] { return running_ == 0; });
    is_busy_ = false;
  }

 private:
  void take_shares(std::unique_lock<std::mutex>& lock) {
    while (loop_.next < loop_.end) {
      const Loop loop = loop_;
      loop_.next += loop.share;
      ++running_;
      lock.unlock();
      loop.body(loop.next, lesser(loop.next + loop.share, loop.end), loop.state);
      lock.lock();
      if (--running_ == 0) is_done_.notify_one();
    }
  }

  void hire(int wanted) {
    const auto help = [this] {
      for (std::unique_lock lock(mutex_);; has_work_.wait(lock)) take_shares(lock);
    };
    try {
      for (; helpers_ < wanted; ++helpers_) std::thread(help).detach();
    } catch (const std::system_error&) {
      // Out of threads: those that exist do the work.
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_, is_done_;
  Loop loop_{};
  int helpers_ = 0, running_ = 0;
  bool is_busy_ = false;
};

// It is never destroyed, as its threads outlive main. A forked child has none of them, and so gets a new one.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int most_threads() {
  constexpr Long kLimit = 1024;
  static const Long wanted = std::strtol(environment("MILLPOND_THREADS").c_str(), nullptr, 10);
  static const Long count = clamped<Long>(wanted > 0 ? wanted : std::thread::hardware_concurrency(), 1, kLimit);
  return static_cast<int>(count);
}

void default_parallel_for(std::int64_t begin, std::int64_t end, std::int64_t grain,
                          void (*body)(std::int64_t, std::int64_t, void*), void* state) {
  const auto parts = clamped<std::int64_t>(ceil_div(end - begin, grain), 1, most_threads());
  if (parts == 1) return body(begin, end, state);
  pool().run({begin, end, ceil_div(end - begin, parts), body, state});
}

}  // namespace millpond::cpu
