// Moves pages between the device and the host tier, with the GPU's copy engines: no kernel and no staging buffer.
#pragma once

#include <cstring>

#include "driver.h"
#include "tiered_cache.h"

namespace omni {

// A tensor of [rows, pages, width] bytes on the device. A row is one layer's keys or values. In a page of the host, its
// rows lie end to end from `host_offset`.
struct PagedTensor {
  bool talker = false;
  uintptr_t address = 0;
  size_t rows = 0, pages = 0, width = 0, host_offset = 0;
};

// Pages of one model that are copied together.
struct Transfer {
  bool talker;
  Direction direction;
  std::vector<PagePair> pairs;
  std::vector<uintptr_t> host_addresses = {};  // one for each pair
};

// Each page takes one strided copy a tensor. Without a driver the "device" is this process's memory.
class PageCopier {
 public:
  PageCopier(std::vector<PagedTensor> tensors, std::optional<Driver> driver)
      : tensors_(std::move(tensors)), driver_(std::move(driver)) {}

  // Returns when the copies have landed.
  void run(const Transfer& transfer) const {
    for (size_t i = 0; i < transfer.pairs.size(); ++i) {
      for (const PagedTensor& tensor : tensors_) {
        if (tensor.talker != transfer.talker || !transfer.pairs[i].differ) continue;
        Driver::Rows from{tensor.address + transfer.pairs[i].device * tensor.width, tensor.pages * tensor.width, true};
        Driver::Rows to{transfer.host_addresses[i] + tensor.host_offset, tensor.width, false};
        if (transfer.direction == Direction::Load) std::swap(from, to);
        copy(to, from, tensor);
      }
    }
    if (driver_) driver_->synchronize();
  }

 private:
  void copy(const Driver::Rows& to, const Driver::Rows& from, const PagedTensor& tensor) const {
    if (driver_) return driver_->copy_rows(to, from, tensor.width, tensor.rows);
    for (size_t row = 0; row < tensor.rows; ++row) {
      std::memcpy(reinterpret_cast<void*>(to.address + row * to.pitch),
                  reinterpret_cast<void*>(from.address + row * from.pitch), tensor.width);
    }
  }

  const std::vector<PagedTensor> tensors_;
  const std::optional<Driver> driver_;
};

}  // namespace omni
