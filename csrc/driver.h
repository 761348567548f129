// The few CUDA driver calls that the step loop makes, looked up at run time so that building needs no CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace omni {

// Every call goes to one stream, in the context that is current on the calling thread.
class Driver {
 public:
  using Handle = uintptr_t;

  Driver(const std::string& library, Handle stream) : library_(open(library)), stream_(stream) {}

  void launch(Handle graph) const { launch_(graph, stream_); }
  void upload(Handle to, const void* from, size_t bytes) const { upload_(to, from, bytes, stream_); }
  void download(void* to, Handle from, size_t bytes) const { download_(to, from, bytes, stream_); }
  void record(Handle event) const { record_(event, stream_); }
  bool reached(Handle event) const { return query_(event); }

  // While any thread captures a graph in CUDA's global mode, which is torch's default, other threads may not query
  // events or allocate. This exempts the calling thread for good.
  void ignore_other_threads_captures() const {
    int relaxed = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
    exchange_capture_mode_(&relaxed);
  }

 private:
  template <class... Arguments>
  struct Call {
    static constexpr int kNotReady = 600;
    const char* name;
    int (*function)(Arguments...);

    Call(void* library, const char* symbol)
        : name(symbol), function(reinterpret_cast<decltype(function)>(dlsym(library, symbol))) {
      if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
    }

    bool operator()(Arguments... arguments) const {
      const int status = function(arguments...);
      if (status != 0 && status != kNotReady)
        throw std::runtime_error(name + (": CUDA error " + std::to_string(status)));
      return status == 0;
    }
  };

  static void* open(const std::string& library) {
    if (void* handle = dlopen(library.c_str(), RTLD_NOW)) return handle;
    throw std::runtime_error(dlerror());
  }

  void* const library_;
  const Handle stream_;
  const Call<Handle, Handle> launch_{library_, "cuGraphLaunch"};
  const Call<Handle, const void*, size_t, Handle> upload_{library_, "cuMemcpyHtoDAsync_v2"};
  const Call<void*, Handle, size_t, Handle> download_{library_, "cuMemcpyDtoHAsync_v2"};
  const Call<Handle, Handle> record_{library_, "cuEventRecord"};
  const Call<Handle> query_{library_, "cuEventQuery"};
  const Call<int*> exchange_capture_mode_{library_, "cuThreadExchangeStreamCaptureMode"};
};

}  // namespace omni
