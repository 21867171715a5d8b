// The tile scheduler covers every tile and K step once, and keeps a cluster's blocks in step.
#include <map>
#include <tuple>

#include "harness.h"
#include "torchlass/gemm/pipeline.h"
#include "torchlass/gemm/scheduler.h"

using namespace torchlass;
using namespace torchlass::gemm;

void covers_the_problem(Coord extent, int batches, const Schedule& schedule, bool swap) {
  constexpr Coord kTile{128, 96};
  constexpr int kSteps = 13;
  Arguments args;
  args.a.view = {{}, {extent.row, 64 * kSteps - 5}, batches};
  args.b.view = {{}, {extent.col, 64 * kSteps - 5}, batches};
  const TileScheduler scheduler(args, schedule, kTile, 64, swap);
  extent = extent.transposed_if(swap);

  std::map<std::tuple<int, int, int, int>, int> visits;
  for (int unit = 0; unit < scheduler.units; ++unit) {
    const auto work_of = [&](int rank) { return scheduler.work(unit, scheduler.seats[rank]); };
    for (int rank = 0; rank < scheduler.cluster_size(); ++rank) {
      const WorkTile work = work_of(rank);
      CHECK(work.steps > 0 && work.output_plane % batches == work.batch &&
            work.output_plane / batches < schedule.slices);
      for (int other = 0; other < scheduler.cluster_size(); ++other) {
        const WorkTile mate = work_of(other);
        const bool same_k = mate.first_step == work.first_step && mate.steps == work.steps;
        CHECK(mate.output_plane == work.output_plane &&
              same_k == (scheduler.seats[rank].split == scheduler.seats[other].split));
        CHECK((scheduler.seats[rank].sharing_a >> other & 1) ==
              (same_k && mate.origin.row == work.origin.row));
        CHECK((scheduler.seats[rank].sharing_b >> other & 1) ==
              (same_k && mate.origin.col == work.origin.col));
      }
      if (work.origin.row >= extent.row || work.origin.col >= extent.col) continue;
      CHECK(work.origin.row % kTile.row == 0 && work.origin.col % kTile.col == 0 &&
            work.first_step + work.steps <= kSteps);
      for (int step = 0; step < work.steps; ++step) {
        CHECK(++visits[{work.batch, work.origin.row, work.origin.col, work.first_step + step}] ==
              1);
      }
    }
  }
  CHECK(int(visits.size()) ==
        batches * ceil_div(extent.row, kTile.row) * ceil_div(extent.col, kTile.col) * kSteps);
}

int main() {
  for (const Coord extent : {Coord{1, 1}, {640, 500}, {1300, 97}, {200, 1400}}) {
    for (const Coord cluster : {Coord{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}}) {
      for (const auto [splits, slices] : {std::pair{1, 1}, {2, 1}, {1, 5}}) {
        for (int options = 0; options < 12; ++options) {
          const Schedule schedule{cluster, splits, slices, 1 + options / 4 * 2, bool(options & 1)};
          covers_the_problem(extent, 1 + options % 3, schedule, options & 2);
        }
      }
    }
  }

  for (const int divisor : {1, 2, 3, 7, 641, 65536, 1000003, INT_MAX}) {
    for (const int dividend :
         {0, 1, divisor - 1, divisor, INT_MAX / divisor * divisor - 1, INT_MAX}) {
      const auto [quotient, remainder] = Divisor(divisor).divide(dividend);
      CHECK(quotient == dividend / divisor && remainder == dividend % divisor);
    }
  }

  RingCursor<3> cursor;
  for (int step = 0; step < 10; ++step, ++cursor)
    CHECK(cursor.stage == step % 3 && cursor.phase == step / 3 % 2);
}
