// The books of one pool of KV cache pages, on the device or the host, and its prefix cache: the index that finds the
// pages which already hold a prompt's prefix.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <optional>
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

  explicit PagePool(int usable) : pages_(1) { add_pages(usable); }

  void add_pages(int count) {
    pages_.resize(pages_.size() + count);
    for (int added = 0; added < count; ++added) free_.push_back(usable() - added);
  }

  int usable() const { return static_cast<int>(pages_.size()) - 1; }
  int free() const { return static_cast<int>(free_.size()); }
  int available() const { return static_cast<int>(free_.size() + idle_.size()); }
  int holders(int page) const { return pages_[page].holders; }
  const std::optional<PageKey>& key(int page) const { return pages_[page].key; }

  // It is not taken yet.
  std::optional<int> find(const PageKey& key) const {
    const auto entry = index_.find(key);
    if (entry == index_.end()) return std::nullopt;
    return entry->second;
  }

  void share(int page) {
    if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
  }

  // Requires available() > 0.
  int take() {
    if (free_.empty()) {
      Page& oldest = pages_[idle_.front()];
      index_.erase(*oldest.key);
      oldest.key.reset();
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
    if (index_.emplace(key, page).second) pages_[page].key = key;
  }

  void release(int page) {
    if (--pages_[page].holders > 0) return;
    if (pages_[page].key) {
      pages_[page].place = idle_.insert(idle_.end(), page);
    } else {
      free_.push_back(page);
    }
  }

 private:
  struct Page {
    int holders = 0;
    std::optional<PageKey> key;      // by which it is found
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
