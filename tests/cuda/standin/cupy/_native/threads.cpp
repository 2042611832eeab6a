// Runs a kernel's threads one at a time, the last block and thread first, as CUDA promises no order.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include "place.h"

enum { MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 64 * 1024 };

static jmp_buf scheduler, fibers[MOST_THREADS];
static StandinState states[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static int running, started;
static void (*kernel)(void**);
static void** arguments;

static dim3 position(unsigned long long n, dim3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

// Unlike swapcontext, this makes no system call.
static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void wait_at(StandinState state) {
  states[running] = state;
  jump(fibers[running], scheduler);
}

static void fiber() {
  for (;;) {
    wait_at(STANDIN_DONE);
    kernel(arguments);
  }
}

static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[running = started++];
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static bool release(int first, int end, StandinState state) {
  bool any = false;
  for (int t = first; t < end; t++)
    if (states[t] == state) states[t] = STANDIN_READY, any = true;
  return any;
}

// Each warp runs as far ahead of the others as its barriers allow.
static void run_fibers(StandinPlace* place, int threads) {
  while (started < threads) start_fiber();
  release(0, threads, STANDIN_DONE);
  do {
    for (int first = 0; first < threads; first += WARP) {
      int end = first + WARP < threads ? first + WARP : threads;
      do {
        for (running = first; running < end; running++) {
          if (states[running] != STANDIN_READY) continue;
          place->thread_index = position(running, place->block);
          jump(scheduler, fibers[running]);
        }
      } while (release(first, end, STANDIN_AT_WARP));
    }
  } while (release(0, threads, STANDIN_AT_BLOCK));
}

extern "C" void run(void (*entry)(void**), void** given, StandinPlace* place, const dim3* sizes,
                    int has_barriers) {
  kernel = entry, arguments = given;
  dim3 grid = place->grid = sizes[0], block = place->block = sizes[1];
  place->wait = wait_at;
  int threads = block.x * block.y * block.z;
  for (unsigned long long b = 1ull * grid.x * grid.y * grid.z; b--;) {
    place->block_index = position(b, grid);
    if (has_barriers) {
      run_fibers(place, threads);
      continue;
    }
    for (int t = threads; t--;) {
      place->thread_index = position(t, block);
      kernel(arguments);
    }
  }
}
