// The books of one paged KV cache, whose tensors are in runtime/engine/kv_cache.py, and its prefix cache: the index
// that finds the pages which already hold a prompt's prefix.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

namespace omni {

// A hash of everything that a full page's contents depend on, chained through the pages before it.
using PageKey = std::array<uint64_t, 2>;

// A page is free, held by requests, or idle: held by none, but findable by its key until it is needed for something
// else.
class PagePool {
 public:
  // Never handed out. Padding rows write here.
  static constexpr int kSpare = 0;

  explicit PagePool(int usable) : pages_(usable + 1) {
    for (int page = usable; page > kSpare; --page) free_.push_back(page);
  }

  int usable() const { return static_cast<int>(pages_.size()) - 1; }
  int available() const { return static_cast<int>(free_.size() + idle_.size()); }
  int idle() const { return static_cast<int>(idle_.size()); }
  int holders(int page) const { return pages_[page].holders; }

  // The pages that hold the longest known run of the first `most` keys. They are not taken yet.
  std::vector<int> find(const std::vector<PageKey>& keys, size_t most) const {
    std::vector<int> found;
    while (found.size() < std::min(most, keys.size())) {
      auto entry = index_.find(keys[found.size()]);
      if (entry == index_.end()) break;
      found.push_back(entry->second);
    }
    return found;
  }

  // How much of `available` it takes to share `found` and hold `total` pages in all.
  int cost(const std::vector<int>& found, int total) const {
    for (int page : found) {
      if (pages_[page].holders > 0) --total;
    }
    return total;
  }

  void share(int page) {
    if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
  }

  // Requires available() > 0.
  int take() {
    if (free_.empty()) {
      Page& oldest = pages_[idle_.front()];
      index_.erase(oldest.key);
      oldest.findable = false;
      free_.push_back(idle_.front());
      idle_.pop_front();
    }
    int page = free_.back();
    free_.pop_back();
    pages_[page].holders = 1;
    return page;
  }

  // Of two requests that computed the same page at once, the first to get here wins.
  void publish(int page, const PageKey& key) {
    if (!index_.emplace(key, page).second) return;
    pages_[page].key = key;
    pages_[page].findable = true;
  }

  // Last page first, so that a prefix outlives its continuations.
  void release(std::vector<int>& held) {
    for (; !held.empty(); held.pop_back()) {
      Page& page = pages_[held.back()];
      if (--page.holders > 0) continue;
      if (page.findable) {
        page.place = idle_.insert(idle_.end(), held.back());
      } else {
        free_.push_back(held.back());
      }
    }
  }

 private:
  struct Page {
    int holders = 0;
    bool findable = false;
    PageKey key{};
    std::list<int>::iterator place;  // in idle_
  };
  struct KeyHash {
    size_t operator()(const PageKey& key) const { return key[0]; }
  };

  std::vector<Page> pages_;
  std::vector<int> free_;
  std::list<int> idle_;  // least recently used first
  std::unordered_map<PageKey, int, KeyHash> index_;
};

}  // namespace omni
