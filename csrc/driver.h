// The few CUDA driver calls that the core makes, looked up at run time so that building needs no CUDA.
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

  // One side of a strided copy: each row starts `pitch` bytes after the last.
  struct Rows {
    uintptr_t address;
    size_t pitch;
    bool on_device;
  };

  Driver(const std::string& library, Handle stream) : library_(open(library)), stream_(stream) {}

  void launch(Handle graph) const { launch_(graph, stream_); }
  void upload(Handle to, const void* from, size_t bytes) const { upload_(to, from, bytes, stream_); }
  void download(void* to, Handle from, size_t bytes) const { download_(to, from, bytes, stream_); }
  void record(Handle event) const { record_(event, stream_); }
  bool reached(Handle event) const { return query_(event); }
  void synchronize() const { synchronize_(stream_); }

  void copy_rows(const Rows& to, const Rows& from, size_t width, size_t rows) const {
    const Copy2D copy{Copy2D::Side(from), Copy2D::Side(to), width, rows};
    copy_2d_(&copy, stream_);
  }

  // Page-locks host memory, without which a copy would be staged by the driver and block its caller.
  void pin(uintptr_t address, size_t bytes) const { register_(reinterpret_cast<void*>(address), bytes, 0); }
  void unpin(uintptr_t address) const { unregister_(reinterpret_cast<void*>(address)); }

  // While any thread captures a graph in CUDA's global mode, which is torch's default, other threads may not query
  // events or allocate. This exempts the calling thread for good.
  void ignore_other_threads_captures() const {
    int relaxed = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
    exchange_capture_mode_(&relaxed);
  }

 private:
  // CUDA_MEMCPY2D. The driver reads whichever of a side's addresses its memory type names.
  struct Copy2D {
    struct Side {
      static constexpr int kHost = 1, kDevice = 2;  // CUmemorytype
      explicit Side(const Rows& rows)
          : memory_type(rows.on_device ? kDevice : kHost),
            host(rows.address),
            device(rows.address),
            pitch(rows.pitch) {}
      size_t x = 0, y = 0;
      int memory_type;
      uintptr_t host, device, array = 0;
      size_t pitch;
    } from, to;
    size_t width, height;
  };
  static_assert(sizeof(Copy2D) == 128);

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
  const Call<Handle> synchronize_{library_, "cuStreamSynchronize"};
  const Call<const Copy2D*, Handle> copy_2d_{library_, "cuMemcpy2DAsync_v2"};
  const Call<void*, size_t, unsigned> register_{library_, "cuMemHostRegister_v2"};
  const Call<void*> unregister_{library_, "cuMemHostUnregister"};
  const Call<int*> exchange_capture_mode_{library_, "cuThreadExchangeStreamCaptureMode"};
};

}  // namespace omni
