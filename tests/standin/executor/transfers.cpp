// Loads, stores, atomics and asynchronous copies.
#include <cstring>

#include "instructions.h"
#include "memory.h"
#include "numbers.h"

namespace standin {
namespace {

constexpr int kWidestAccess = 32;

template <class T>
u64 read_as(const char* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

u64 read_number(const char* place, int size) {
  if (size == 4) return read_as<u32>(place);
  if (size == 2) return read_as<u16>(place);
  return size == 8 ? read_as<u64>(place) : read_as<u8>(place);
}

bool acquires(const Step& step) {
  return step.has(Modifier::acquire_) || step.has(Modifier::acq_rel_);
}

void note_poll(const Step& step) {
  Block& block = step.block;
  block.polls = block.changes_seen == step.launch.changes ? block.polls + 1 : 0;
  block.changes_seen = step.launch.changes;
}

// An atomic load, which races with nothing.
const char* poll(const Step& step, u64 address, int size) {
  if (acquires(step)) acquire(step, address);
  note_poll(step);
  return locate_global(step, address, size, size);
}

}  // namespace

void load_parameter(const Step& step) {
  const Integer type(step.instruction.type);
  const u64 *parameters = step.launch.parameters, *addresses = step[1];
  const i64 offset = step.instruction.offset;
  step.assign([=](int lane) {
    const u32 address = addresses[lane] + offset;
    return type.extend(parameters[address / 8] >> address % 8 * 8);
  });
}

// ld {a, b, ...}, [address]
void load(const Step& step) {
  const Instruction& instruction = step.instruction;
  const Integer type(instruction.type);
  const int count = step.operands() - 1, each = type.bits / 8, size = count * each;
  const bool shared = step.has(Modifier::shared_);
  const bool atomic =
      acquires(step) || step.has(Modifier::relaxed_) || step.has(Modifier::volatile_);
  const u64* addresses = step[count];
  if (shared) count_shared(step, addresses, step.lanes, size);
  if (!shared && !atomic) count_global(step, addresses, instruction.offset);
  for_lanes(step.lanes, [&](int lane) {
    const u64 address = addresses[lane] + instruction.offset;
    const char* place = shared   ? read_shared(step, address, size)
                        : atomic ? poll(step, address, size)
                                 : read_global(step, address, size, size);
    for (int i = 0; i < count; ++i)
      step[i][lane] = type.extend(read_number(place + i * each, each));
  });
}

// st [address], {a, b, ...}
void store(const Step& step) {
  const Instruction& instruction = step.instruction;
  const int count = step.operands() - 1, each = bytes_of(instruction.type), size = count * each;
  const bool shared = step.has(Modifier::shared_);
  const u64* addresses = step[0];
  if (shared) count_shared(step, addresses, step.lanes, size);
  if (!shared) count_global(step, addresses, instruction.offset);
  for_lanes(step.lanes, [&](int lane) {
    char data[kWidestAccess + sizeof(u64)];  // each number overwrites the excess of the last
    for (int i = 0; i < count; ++i) std::memcpy(data + i * each, &step[1 + i][lane], sizeof(u64));
    const u64 address = addresses[lane] + instruction.offset;
    shared ? write_shared(step, address, size, data) : write_global(step, address, size, data);
  });
}

// atom.add old, [address], addend
void atomic_add(const Step& step) {
  const int size = bytes_of(step.instruction.type);
  for_lanes(step.lanes, [&](int lane) {
    const u64 address = step[1][lane] + step.instruction.offset, addend = step[2][lane];
    char* place = locate_global(step, address, size, size);
    const u64 old = read_number(place, size), sum = old + addend;
    std::memcpy(place, &sum, size);
    step[0][lane] = old;
    if (step.has(Modifier::release_) || step.has(Modifier::acq_rel_)) release(step, address);
    if (acquires(step)) acquire(step, address);
    step.launch.changes += addend != 0;
    note_poll(step);
  });
}

// cp.async [target], [source], size, bytes to read. The data lands only when it is waited for, so a
// read that comes too early finds the old bytes.
void start_copy(const Step& step) {
  const Instruction& instruction = step.instruction;
  for_lanes(step.lanes, [&](int lane) {
    const u32 target = step[0][lane] + instruction.offset, size = step[2][lane];
    const u32 wanted = step.operands() > 3 ? static_cast<u32>(step[3][lane]) : size;
    if (wanted > size) step.fail("cp.async reads more than it copies");
    check_copy_target(step, target, size);
    AsyncCopy copy{target, size, step.warp.committed_groups, {}};
    const u64 source = step[1][lane] + instruction.source_offset;
    if (wanted) std::memcpy(copy.data, read_global(step, source, wanted, size), wanted);
    step.warp.copies.push_back(copy);
  });
}

void finish_copies(const Step& step) {
  auto& copies = step.warp.copies;
  const u32 may_remain = step.instruction.immediate;
  while (!copies.empty() && copies.front().group + may_remain < step.warp.committed_groups) {
    write_copied(step, copies.front());
    copies.pop_front();
  }
}

}  // namespace standin
