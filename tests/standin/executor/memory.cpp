#include "memory.h"

#include <algorithm>
#include <cstring>

namespace standin {
namespace {

void note(Access& access, const Step& step) {
  const u32 others = access.epoch == step.block.epoch ? access.warps : 0;
  access = {step.block.epoch, others | 1u << step.warp_id, step.block.id, step.instruction.line};
}

// Whether another warp made it since the last barrier.
bool by_another_warp(const Access& access, const Step& step) {
  return access.epoch == step.block.epoch && (access.warps & ~(1u << step.warp_id));
}

// A warp that has itself stored the value may read it.
bool only_by_other_warps(const Access& access, const Step& step) {
  return access.epoch == step.block.epoch && !(access.warps >> step.warp_id & 1);
}

// Whether another block made it, and has not released it to this one.
bool by_another_block(const Access& access, const Step& step) {
  if (access.block < 0 || access.block == step.block.id) return false;
  return !step.launch.cooperative || step.block.known[access.block] <= access.epoch;
}

char* locate_shared(const Step& step, u32 address, int size) {
  if (address & (size - 1)) step.fail("misaligned shared access");
  if (u64{address} + size > step.block.shared.size()) step.fail("shared access out of bounds");
  return &step.block.shared[address];
}

void put_shared(const Step& step, u32 address, int size, const void* data, Store store) {
  char* place = locate_shared(step, address, size);
  const bool changes = std::memcmp(place, data, size) != 0;
  for (u32 at = address; at < address + size; at += 2) {
    History& history = step.launch.shared_history[at];
    if (changes && by_another_warp(history.read, step)) {
      step.report("shared write-after-read race", history.read.line);
    }
    if (changes && by_another_warp(history.write, step)) {
      step.report("shared write-after-write race", history.write.line);
    }
    note(history.write, step);
    if (!step.block.stores.empty()) step.block.stores[at / 2] = store;
  }
  std::memcpy(place, data, size);
}

// An aligned access lies within one page, so its histories follow this one.
History* global_history(Launch& launch, u64 address) {
  const u64 number = address / Launch::kPageBytes;
  if (number != launch.cached_page_number) {
    auto& page = launch.global_history[number];
    if (!page) page = std::make_unique<Launch::Page>();
    launch.cached_page_number = number;
    launch.cached_page = page.get();
  }
  return &(*launch.cached_page)[address % Launch::kPageBytes / 2];
}

void merge(Clock& into, const Clock& from) {
  into.resize(std::max(into.size(), from.size()));
  for (std::size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

}  // namespace

const char* read_shared(const Step& step, u32 address, int size) {
  const char* place = locate_shared(step, address, size);
  for (u32 at = address; at < address + size; at += 2) {
    History& history = step.launch.shared_history[at];
    if (only_by_other_warps(history.write, step)) {
      step.report("shared read-after-write race", history.write.line);
    }
    note(history.read, step);
  }
  return place;
}

void write_shared(const Step& step, u32 address, int size, const void* data) {
  put_shared(step, address, size, data, {step.block.time, static_cast<u32>(step.warp_id)});
}

void check_copy_target(const Step& step, u32 address, int size) {
  locate_shared(step, address, size);
  for (u32 at = address; at < address + size; at += 2) {
    const Access& read = step.launch.shared_history[at].read;
    if (by_another_warp(read, step)) step.report("cp.async races with a shared read", read.line);
  }
}

void write_copied(const Step& step, const AsyncCopy& copy) {
  put_shared(step, copy.address, copy.size, copy.data, {});  // Triton gives these no fence
}

const char* read_shared_async(const Step& step, u32 address, int size) {
  const char* place = read_shared(step, address, size);
  for (u32 at = address; at < address + size; at += 2) {
    const Store store = step.block.stores[at / 2];
    const u32 fenced = std::max(step.warp.fence_time, step.block.warps[store.warp].fence_time);
    if (store.time > fenced) step.report("wgmma reads a store without fence.proxy.async");
  }
  return place;
}

char* locate_global(const Step& step, u64 address, int size, int alignment) {
  if (address & (alignment - 1)) step.fail("misaligned global access");
  Launch& launch = step.launch;
  const auto holds = [&](const Span& span) {
    return address >= span.begin && address < span.end && span.end - address >= u64(size);
  };
  if (!holds(launch.cached_span)) {
    const Span* end = launch.spans + launch.span_count;
    const Span* found = std::find_if(launch.spans, end, holds);
    if (found == end) step.fail("global access out of bounds");
    launch.cached_span = *found;
  }
  return reinterpret_cast<char*>(address);
}

const char* read_global(const Step& step, u64 address, int size, int alignment) {
  const char* place = locate_global(step, address, size, alignment);
  History* history = global_history(step.launch, address);
  for (const History* end = history + size / 2; history < end; ++history) {
    const Access& write = history->write;
    if (only_by_other_warps(write, step)) {
      step.report("global read-after-write race between warps", write.line);
    } else if (by_another_block(write, step)) {
      step.report("global read-after-write race between blocks", write.line);
    }
    note(history->read, step);
  }
  return place;
}

void write_global(const Step& step, u64 address, int size, const void* data) {
  char* place = locate_global(step, address, size, size);
  const bool changes = std::memcmp(place, data, size) != 0;
  const auto check = [&](const Access& earlier, const char* in_block, const char* between) {
    if (by_another_warp(earlier, step)) step.report(in_block, earlier.line);
    if (by_another_block(earlier, step)) step.report(between, earlier.line);
  };
  History* history = global_history(step.launch, address);
  for (const History* end = history + size / 2; history < end; ++history) {
    if (changes) {
      check(history->write, "global write-after-write race between warps",
            "global write-after-write race between blocks");
      check(history->read, "global write-after-read race between warps",
            "global write-after-read race between blocks");
    }
    note(history->write, step);
  }
  std::memcpy(place, data, size);
  step.launch.changes += changes;
}

// One thread releases for its block, so only what came before the last barrier is covered.
void release(const Step& step, u64 address) {
  if (!step.launch.cooperative) return;
  step.block.known[step.block.id] = step.block.epoch;
  merge(step.launch.released[address], step.block.known);
}

void acquire(const Step& step, u64 address) {
  if (step.launch.cooperative) merge(step.block.acquired, step.launch.released[address]);
}

}  // namespace standin
