// The Hopper kernel's three policies, and the Params and shared memory that follow from them.
#pragma once

#include "torchlass/gemm/policies.h"
#include "torchlass/mainloop/operand_sums.h"
#include "torchlass/mainloop/reduction.h"
#include "torchlass/mainloop/tiling.h"
#include "torchlass/scheduler/work_queue.h"

namespace torchlass::gemm {

template <MainloopPolicy Mainloop_, SchedulerPolicy Scheduler_, EpiloguePolicy Epilogue_>
struct Hopper {
  using Mainloop = Mainloop_;
  using Scheduler = Scheduler_;
  using Epilogue = Epilogue_;
  using Reduction = mainloop::Reduction<Mainloop, Scheduler>;

  static constexpr int kConsumerWarps = Mainloop::kConsumerWarps;
  static constexpr int kThreads = (Mainloop::kConsumers + 1) * arch::kWarpgroupSize;
  static constexpr int kSpareWarps = arch::kWarpgroupWarps - 1;
  // An SM has 228 KB, and keeps 1 KB of it for each block.
  static constexpr int kSharedLimit = 228 * 1024 / Mainloop::kBlocksPerSm - 1024;

  struct alignas(16) Assignment {
    Coord origin;
    int output_plane, steps;
  };

  // Shared memory holds this, then the ring, then the epilogue's slots.
  struct alignas(1024) Control {
    Assignment assignments[Mainloop::kMaxStages];
    mainloop::RingBarriers<Mainloop::kMaxStages> ring;
    scheduler::WorkQueue::Mailbox mailbox;
    typename Reduction::Barriers reduction;
    typename Epilogue::Barriers epilogue[kConsumerWarps];
    mainloop::Turns turns;
    // Ping-pong's state. It lies here because the largest tiles have no register to spare for it.
    mainloop::Cursor next_cursor[2];
    int turns_taken[kConsumerWarps];
  };
  static_assert(sizeof(Control) == 1024);

  struct Params {
    Scheduler scheduler;
    Reduction reduction;
    unsigned* tile_counter;
    int stages, staging_offset, prefetch_a, prefetch_b, admit_next_steps;
    mainloop::SumParams sums;
    // One of each for every segment along N or M.
    Array<typename Mainloop::Params, Scheduler::kSegments> operands;
    Array<typename Epilogue::Params, Scheduler::kSegments> epilogue;

    Params(const Arguments& args, const Schedule& schedule)
        : scheduler(args, schedule, {Mainloop::OutputTile::kM, Mainloop::OutputTile::kN},
                    Mainloop::Tile::kK, Mainloop::kSwap),
          reduction(args, schedule),
          tile_counter(schedule.tile_counter),
          stages(reduction.stages()),
          staging_offset(sizeof(Control) + schedule.stages * Mainloop::kStageBytes),
          prefetch_a((Mainloop::kSwap ? schedule.b : schedule.a).prefetch_steps),
          prefetch_b((Mainloop::kSwap ? schedule.a : schedule.b).prefetch_steps),
          admit_next_steps(schedule.admit_next_steps),
          sums(args, {Mainloop::Tile::kM, Mainloop::Tile::kN}, Mainloop::kSwap) {
      require(
          stages >= 2 && schedule.stages <= Mainloop::kMaxStages && staging_offset <= kSharedLimit,
          "this kernel cannot have that many stages");
      require(!sums.destination || Mainloop::kSumsOperand, "this kernel cannot sum an operand");
      require(!Mainloop::kGatheringWarps || !tile_counter,
              "gathering needs tiles in a fixed order");
      int i = 0;
      for (const Arguments* segment = &args; segment; segment = segment->beside, ++i) {
        operands[i] = {Scheduler::for_loaders(*segment), schedule, scheduler.cluster};
        epilogue[i] = typename Epilogue::Params(segment->epilogue, schedule.slots,
                                                (kSharedLimit - staging_offset) / kConsumerWarps);
        require(segment->a.major == args.a.major && segment->b.major == args.b.major &&
                    epilogue[i].shares_slots_with(epilogue[0]),
                "segments side by side need the same layouts, sources and outputs");
      }
    }

    int shared_bytes() const { return staging_offset + kConsumerWarps * epilogue[0].warp_bytes(); }
  };

  // What every warp knows of its block.
  struct Block {
    const Params& params;
    const Scheduler& scheduler;
    Control& control;
    typename Mainloop::Ring ring;

    TORCHLASS_DEVICE Block(const Params& params, char* memory)
        : params(params),
          scheduler(params.scheduler),
          control(*reinterpret_cast<Control*>(memory)),
          ring{control.ring, memory + sizeof(Control), params.stages} {}

    TORCHLASS_DEVICE int own_split() const { return scheduler.seats[arch::cluster_rank()].split; }

    // Lane 0 reads for the warp, since its arrival is what lets the producer write there again.
    TORCHLASS_DEVICE Assignment wait_for_assignment(mainloop::Cursor cursor) const {
      ring.wait_full(cursor);
      Assignment work{};
      if (arch::lane_index() == 0) work = control.assignments[cursor.stage];
      return {{arch::uniform(work.origin.row), arch::uniform(work.origin.col)},
              arch::uniform(work.output_plane),
              arch::uniform(work.steps)};
    }

    // The block that this lane tells when the warp is done with a stage, or -1. Each block that
    // shares the loads gets one lane, and lane 0 has the warp's own.
    TORCHLASS_DEVICE int rank_to_release() const {
      const int lane = arch::lane_index(), sharers = scheduler.blocks_per_split();
      const int rank = arch::cluster_rank() + lane, end = (own_split() + 1) * sharers;
      return lane >= sharers ? -1 : rank < end ? rank : rank - sharers;
    }
  };
};

}  // namespace torchlass::gemm
