// What a kernel and the code that runs its threads share.
struct dim3 { unsigned x, y, z; };
enum StandinState { STANDIN_READY, STANDIN_AT_WARP, STANDIN_AT_BLOCK, STANDIN_DONE };
struct StandinPlace {
  dim3 grid, block, block_index, thread_index;
  void (*wait)(StandinState);
};
