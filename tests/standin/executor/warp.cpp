// Control flow. A warp's lanes run together; after a branch that splits them, those that are
// furthest behind run, until all meet again.
#include <algorithm>
#include <climits>

#include "instructions.h"
#include "numbers.h"

namespace standin {
namespace {

void execute(const Step& step) {
  switch (step.instruction.op) {
    case Op::mov_:
    case Op::selp_:
      return integer_arithmetic(step);  // whatever the type, they copy bits
    case Op::pack_:
      return pack(step);
    case Op::unpack_:
      return unpack(step);
    case Op::setp_:
      return compare(step);
    case Op::cvt_:
      return convert(step);
    case Op::ld_param_:
      return load_parameter(step);
    case Op::ld_:
      return load(step);
    case Op::st_:
      return store(step);
    case Op::atom_:
      return atomic_add(step);
    case Op::cp_async_:
      return start_copy(step);
    case Op::cp_commit_:
      ++step.warp.committed_groups;
      return;
    case Op::cp_wait_:
      return finish_copies(step);
    case Op::proxy_fence_:
      step.warp.fence_time = step.block.time++;
      return;
    case Op::ldmatrix_:
      return load_matrices(step);
    case Op::stmatrix_:
      return store_matrices(step);
    case Op::mma_:
      return mma(step);
    case Op::wgmma_:
      return wgmma(step);
    case Op::shfl_:
      return shuffle(step);
    case Op::redux_:
      return reduce(step);
    case Op::ret_:
      step.warp.live &= ~step.lanes;
      return;
    case Op::bra_:
    case Op::bar_:
    case Op::warp_sync_:
      return;
    default:
      return is_float(step.instruction.type) ? float_arithmetic(step) : integer_arithmetic(step);
  }
}

struct Position {
  int counter;
  u32 lanes;  // none, if the lanes wait at different collective instructions
};

Position next_position(const Program& program, const Warp& warp) {
  if (warp.converged) return {warp.counters[0], warp.live};
  int earliest = INT_MAX;
  for_lanes(warp.live, [&](int lane) {
    const int counter = warp.counters[lane];
    if (!is_collective(program.instructions[counter].op)) earliest = std::min(earliest, counter);
  });
  const bool all_wait = earliest == INT_MAX;
  Position position{all_wait ? warp.counters[std::countr_zero(warp.live)] : earliest, 0};
  for_lanes(warp.live, [&](int lane) {
    position.lanes |= u32{warp.counters[lane] == position.counter} << lane;
  });
  if (all_wait && position.lanes != warp.live) position.lanes = 0;
  return position;
}

u32 enabled_lanes(const Instruction& instruction, const Warp& warp) {
  if (instruction.guard < 0) return kAllLanes;
  const u64* predicate = &warp.registers[instruction.guard * kLanes];
  u32 lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= static_cast<u32>(predicate[lane] & 1) << lane;
  return instruction.guard_negated ? ~lanes : lanes;
}

void advance(Warp& warp, Position position, u32 branching, int target) {
  warp.converged =
      (position.lanes & warp.live) == warp.live && (branching == 0 || branching == position.lanes);
  if (warp.converged) {
    warp.counters[0] = branching ? target : position.counter + 1;
    return;
  }
  for_lanes(position.lanes, [&](int lane) {
    warp.counters[lane] = branching >> lane & 1 ? target : position.counter + 1;
  });
}

}  // namespace

Stop run_warp(Launch& launch, Block& block, int warp_id) {
  Warp& warp = block.warps[warp_id];
  const int polls = block.polls;
  while (warp.live) {
    const Position position = next_position(launch.program, warp);
    const Instruction& instruction = launch.program.instructions[position.counter];
    const u32 lanes = position.lanes & enabled_lanes(instruction, warp);
    const Step step{launch, block, warp_id, warp, instruction, lanes};
    if (!position.lanes) step.fail("a warp's lanes wait at different instructions");
    if (lanes) execute(step);
    ++launch.counters->instructions;
    const u32 branching = instruction.op == Op::bra_ ? lanes : 0;
    advance(warp, position, branching, instruction.immediate);
    if (instruction.op == Op::bar_ && lanes) return Stop::kAtBarrier;
    if (branching && block.polls > polls) return Stop::kSpinning;
  }
  return Stop::kFinished;
}

}  // namespace standin
