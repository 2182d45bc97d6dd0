// The types and macros that the kernels are written with, for CUDA. prelude.cl defines the same names.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

// With RESIDENT_GROUPS, the compiler may use all the registers that so many groups on a processor leave.
#ifdef RESIDENT_GROUPS
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_GROUPS) void
#else
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#endif
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define RESTRICT __restrict__
#define ALIGNED(bytes) __align__(bytes)
#define SHARED __shared__
// Past 48 KB, CUDA takes the size at launch. A kernel has one such array.
#define SHARED_LARGE(type, name, count) extern __shared__ __align__(16) type name[]

#define THREAD ((int)threadIdx.x)
#define GROUP ((int)blockIdx.x)
#define GROUPS ((int)gridDim.x)
#define BARRIER() __syncthreads()
#define MEMORY_BARRIER() __syncthreads()  // orders the group's use of global memory too

// Hints that keep the lanes of a warp in step. No result depends on them.
#define ANY_LANE(condition) __any_sync(0xffffffffu, condition)
#define JOIN_LANES() __syncwarp()

#define POPCOUNT(bits) __popc(bits)
#define LEADING_ZEROS(bits) __clz(bits)

#define ATOMIC_ADD(address, value) atomicAdd(address, value)
#define ATOMIC_MIN(address, value) atomicMin(address, value)
#define ATOMIC_MAX(address, value) atomicMax(address, value)
#define ATOMIC_OR(address, value) atomicOr(address, value)
#define ATOMIC_CAS(address, expected, value) atomicCAS(address, expected, value)
#define ATOMIC_CAS64(address, expected, value) atomicCAS((u64*)(address), (u64)(expected), (u64)(value))
#define ATOMIC_ADD64(address, value) atomicAdd((u64*)(address), (u64)(value))
#define ATOMIC_MIN64(address, value) atomicMin((u64*)(address), (u64)(value))
#define ATOMIC_MAX64(address, value) atomicMax((u64*)(address), (u64)(value))

// A product that is rounded on its own, never fused with a sum.
#define MULTIPLY64(a, b) __dmul_rn(a, b)
#define BITS64(number) __double_as_longlong(number)

#if __CUDA_ARCH__ >= 610
#define HAS_PTX
#endif
