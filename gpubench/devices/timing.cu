// What the timing loop queues around a sample.

// One thread spins until `cycles` of its multiprocessor's clock have passed. It touches no memory.
extern "C" __global__ void delay(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}

// Reads `count` vectors of zeros, which fills the L2 cache with clean lines. The store never happens, but the compiler
// cannot know that, so it keeps the loads.
extern "C" __global__ void sweep(uint4* zeros, unsigned count) {
  unsigned seen = 0;
  for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    const uint4 vector = zeros[at];
    seen |= vector.x | vector.y | vector.z | vector.w;
  }
  if (seen) zeros->x = seen;
}

extern "C" __global__ void nothing() {}
