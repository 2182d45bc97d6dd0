// The types and macros that the kernels are written with, for OpenCL 1.2. prelude.cuh defines the same names.

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable

typedef uchar u8;
typedef char i8;
typedef ushort u16;
typedef short i16;
typedef uint u32;
typedef int i32;
typedef ulong u64;
typedef long i64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
// PoCL 3.0 gives a function that is not inlined another copy of the shared arrays.
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define RESTRICT restrict
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define SHARED __local
#define SHARED_LARGE(type, name, count) __local type name[count]

#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define GROUPS ((int)get_num_groups(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define MEMORY_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// NVIDIA_PTX is the compute capability, such as 90, where the compiler is NVIDIA's and takes inline PTX.
#if NVIDIA_PTX >= 70
FUNCTION bool any_lane(bool condition) {
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"((u32)condition));
    return any;
}
#define ANY_LANE(condition) any_lane(condition)
#define JOIN_LANES() asm volatile("bar.warp.sync 0xffffffff;")
#define HAS_PTX
#else
#define ANY_LANE(condition) (condition)
#define JOIN_LANES()
#endif

#define POPCOUNT(bits) ((int)popcount((u32)(bits)))
#define LEADING_ZEROS(bits) ((int)clz((u32)(bits)))

#define ATOMIC_ADD(address, value) atomic_add(address, value)
#define ATOMIC_MIN(address, value) atomic_min(address, value)
#define ATOMIC_MAX(address, value) atomic_max(address, value)
#define ATOMIC_OR(address, value) atomic_or(address, value)
#define ATOMIC_CAS(address, expected, value) atomic_cmpxchg(address, expected, value)
#define ATOMIC_CAS64(address, expected, value) atom_cmpxchg((GLOBAL u64*)(address), (u64)(expected), (u64)(value))
#define ATOMIC_ADD64(address, value) atom_add((GLOBAL u64*)(address), (u64)(value))
#define ATOMIC_MIN64(address, value) atom_min((GLOBAL u64*)(address), (u64)(value))
#define ATOMIC_MAX64(address, value) atom_max((GLOBAL u64*)(address), (u64)(value))

#define MULTIPLY64(a, b) ((a) * (b))
#define BITS64(number) as_long(number)
