// The tile scheduler covers every tile and K step once, and keeps a cluster's blocks in step.
#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "harness.h"
#include "torchlass/mainloop/ring.h"
#include "torchlass/scheduler/side_by_side.h"
#include "torchlass/scheduler/stream_k.h"

using namespace torchlass;
using namespace torchlass::gemm;
using namespace torchlass::scheduler;

void covers_the_problem(Coord extent, int batches, const Schedule& schedule, bool swap) {
  constexpr Coord kTile{128, 96};
  constexpr int kSteps = 13;
  Arguments args;
  args.a.view = {{}, {extent.row, 64 * kSteps - 5}, batches};
  args.b.view = {{}, {extent.col, 64 * kSteps - 5}, batches};
  const Dense scheduler(args, schedule, kTile, 64, swap);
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

// Segments along N or M have their own tiles, and along K their own last step.
template <bool kAlongM>
void covers_every_segment(Coord cluster, bool swap) {
  constexpr Coord kTile{128, 96};
  constexpr int kRows = 300, kWidths[] = {200, 8, 500};
  Arguments args[3];
  for (int i = 0; i < 3; ++i) {
    const auto [m, n] = Coord{kRows, kWidths[i]}.transposed_if(kAlongM);
    args[i].a.view.extent = {m, 70}, args[i].b.view.extent = {n, 70};
    args[i].segments = 2, args[i].more_a[0].view.extent = {m, 130};
    args[i].beside = i < 2 ? &args[i + 1] : nullptr;
  }
  const SideBySide<3, kAlongM> scheduler(args[0], {cluster}, kTile, 64, swap);
  std::map<std::tuple<int, int, int>, int> visits;
  for (int unit = 0; unit < scheduler.units; ++unit) {
    const int segment = scheduler.segment_of(scheduler.work(unit, {}).output_plane);
    for (int rank = 0; rank < scheduler.cluster_size(); ++rank) {
      const WorkTile work = scheduler.work(unit, scheduler.seats[rank]);
      CHECK(scheduler.segment_of(work.output_plane) == segment && work.steps == 2 + 3);
      const Coord at = work.origin.transposed_if(swap != kAlongM);
      if (at.row < kRows && at.col < kWidths[segment])
        CHECK(++visits[{segment, at.row, at.col}] == 1);
    }
  }
  const Coord tile = kTile.transposed_if(swap != kAlongM);
  int tiles = 0;
  for (const int width : kWidths) tiles += ceil_div(kRows, tile.row) * ceil_div(width, tile.col);
  CHECK(int(visits.size()) == tiles);
  const auto [segment, step] = SegmentSteps<3>(args[0], 64).locate(4);
  CHECK(segment == 1 && step == 2);
}

// Every step is taken once, a cut tile has each of its parts once, and no cluster has much more to
// do than an even share.
void streams_evenly(int tiles, int steps, int clusters, int most_parts) {
  Arguments args;
  args.a.view = {{}, {128, 64 * steps}, tiles}, args.b.view = {{}, {128, 64 * steps}, tiles};
  const StreamK scheduler(args, {.stream = {most_parts, clusters}}, {128, 128}, 64, false);
  std::vector<int> visits(tiles * steps), loads(clusters), pieces(2 * clusters), parts(tiles);
  for (int drawn = 0; drawn < scheduler.units; ++drawn) {
    int unit = drawn;
    do {
      const WorkTile work = scheduler.work(unit, {});
      CHECK(work.steps > 0 && work.first_step + work.steps <= steps);
      for (int step = 0; step < work.steps; ++step)
        ++visits.at(work.batch * steps + work.first_step + step);
      loads[drawn % clusters] += work.steps;
      if (work.output_plane >= 0) continue;
      const StreamK::Piece piece = scheduler.piece_of(work.output_plane);
      CHECK(scheduler.plane_of(piece) == work.batch && piece.tile < clusters);
      CHECK(piece.part < scheduler.parts && ++pieces.at(scheduler.number_of(piece)) == 1);
      ++parts[work.batch];
    } while (scheduler.continues(unit));
  }
  CHECK(std::ranges::count(visits, 1) == tiles * steps && scheduler.parts <= most_parts);
  for (const int count : parts) CHECK(count == 0 || count == scheduler.parts);
  const int busiest = std::ranges::max(loads);
  CHECK(busiest <= ceil_div(tiles, clusters) * steps);
  if (steps >= 1000 && most_parts * (tiles % clusters) > clusters)
    CHECK(busiest <= 1.35 * tiles * steps / clusters);
}

int main() {
  for (int tiles = 1; tiles < 300; ++tiles) {
    for (const int steps : {5, 40, 1000}) {
      for (const int most_parts : {1, 2, 5})
        streams_evenly(tiles, steps, tiles % 2 ? 132 : 66, most_parts);
    }
  }
  for (const Coord cluster : {Coord{1, 1}, {2, 1}, {1, 4}}) {
    for (const bool swap : {false, true})
      covers_every_segment<false>(cluster, swap), covers_every_segment<true>(cluster, swap);
  }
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

  mainloop::Cursor cursor;
  for (int step = 0; step < 10; ++step, cursor.advance(3))
    CHECK(cursor.stage == step % 3 && cursor.phase == step / 3 % 2);
}
