// One model's pages in both tiers of the prefix cache: on the device, and in pinned host memory.
//
// Copies run on a stream of their own, and no event ties it to the steps'. They are ordered by what the host has seen:
//   - A request lets go of its pages only once every step that used them has been collected.
//   - So a page that nobody else holds is safe to copy from or into, and only such pages are queued.
//   - A copy holds both of its pages until it has landed, and a request runs no step while one of its own is arriving.
#pragma once

#include <deque>
#include <unordered_set>

#include "page_pool.h"

namespace omni {

// A page of the device, and the page of the host with the same key.
struct PagePair {
  int device, host;
  bool differ;  // if not, the pair is queued only to keep its place in the order of eviction
};

enum class Direction { Load, Save };

// A page is saved when its last holder lets go of it, so evicting it from the device costs nothing.
class TieredCache {
 public:
  explicit TieredCache(int device_pages) : device(device_pages), host(0) {}

  PagePool device, host;

  // How many of the first `most` keys, in an unbroken run, are in one tier or the other.
  int known(const std::vector<PageKey>& keys, size_t most) const {
    const auto end = keys.begin() + std::min(most, keys.size());
    auto is_known = [&](const PageKey& key) { return device.find(key) || host.find(key); };
    return static_cast<int>(std::find_if_not(keys.begin(), end, is_known) - keys.begin());
  }

  // How much of `device.available()` it takes to `claim` these.
  int cost(const std::vector<PageKey>& keys, int known, int total) const {
    auto is_held = [&](const PageKey& key) { return device.holders(device.find(key).value_or(PagePool::kSpare)) > 0; };
    return total - static_cast<int>(std::count_if(keys.begin(), keys.begin() + known, is_held));
  }

  // Fills `pages` with `total` pages, of which the first `known` hold their keys' rows or soon will. Returns how many
  // come from the host.
  int claim(const std::vector<PageKey>& keys, int known, int total, std::vector<int>& pages) {
    pages.assign(total, PagePool::kSpare);
    // Those on the device first, so that taking the others cannot evict them.
    for (int i = 0; i < known; ++i) {
      if (const auto page = device.find(keys[i])) device.share(pages[i] = *page);
    }
    int loaded = 0;
    for (int i = 0; i < total; ++i) {
      if (pages[i] != PagePool::kSpare) continue;
      pages[i] = device.take();
      if (i >= known) continue;
      const PagePair pair{pages[i], *host.find(keys[i]), true};
      device.share(pair.device);
      host.share(pair.host);
      device.publish(pair.device, keys[i]);
      arriving_.insert(pair.device);
      loads_.push_back(pair);
      ++loaded;
    }
    return loaded;
  }

  bool any_arriving(const std::vector<int>& pages) const {
    return std::any_of(pages.begin(), pages.end(), [&](int page) { return arriving_.count(page) > 0; });
  }

  // Requires that no step which uses `pages` on their holder's behalf is still on the device.
  void release(std::vector<int>& pages) {
    std::vector<PagePair> pairs;
    for (int page : pages) pairs.push_back(pair_to_save(page));
    pages.clear();
    // Last page first, so that in both tiers a prefix outlives its continuations.
    bool behind_a_copy = false;
    for (auto pair = pairs.rbegin(); pair != pairs.rend(); ++pair) {
      behind_a_copy |= pair->differ;
      if (behind_a_copy && pair->host != PagePool::kSpare) {
        saves_.push_back(*pair);
      } else {
        let_go(*pair);
      }
    }
  }

  bool copying() const { return !loads_.empty() || !saves_.empty(); }

  // The front of a queue, with up to `most` pairs to copy. They stay queued until `landed`.
  std::vector<PagePair> next(Direction direction, int most) const {
    std::vector<PagePair> pairs;
    for (const PagePair& pair : direction == Direction::Load ? loads_ : saves_) {
      if (pair.differ && most-- == 0) break;
      pairs.push_back(pair);
    }
    return pairs;
  }

  void landed(Direction direction, size_t count) {
    for (auto& queue = direction == Direction::Load ? loads_ : saves_; count > 0; --count, queue.pop_front()) {
      arriving_.erase(queue.front().device);
      let_go(queue.front());
    }
  }

  // Pages of the device that requests hold, as opposed to those that only a copy does.
  int held() const {
    auto only_copied = [&](const PagePair& pair) { return device.holders(pair.device) == 1; };
    const auto copied = std::count_if(loads_.begin(), loads_.end(), only_copied) +
                        std::count_if(saves_.begin(), saves_.end(), only_copied);
    return device.usable() - device.available() - static_cast<int>(copied);
  }

  int cached() const { return device.usable() - device.free() - held(); }

 private:
  // Its host page is the spare one if it is not to be saved. Until a save lands, its key is found on the device first.
  PagePair pair_to_save(int page) {
    const std::optional<PageKey>& key = device.key(page);
    if (!key || device.holders(page) > 1) return {page, PagePool::kSpare, false};
    if (const auto saved = host.find(*key)) {
      host.share(*saved);
      return {page, *saved, false};
    }
    if (host.available() == 0) return {page, PagePool::kSpare, false};
    const int fresh = host.take();
    host.publish(fresh, *key);
    return {page, fresh, true};
  }

  void let_go(const PagePair& pair) {
    device.release(pair.device);
    if (pair.host != PagePool::kSpare) host.release(pair.host);
  }

  std::deque<PagePair> loads_, saves_;
  std::unordered_set<int> arriving_;  // the device's pages in `loads_`
};

}  // namespace omni
