// Includes Metalium's kernel API, and gives release 0.59 the names of the current one.
#ifndef TILEWHEEL_COMPAT_H
#define TILEWHEEL_COMPAT_H

#include <cstdint>

#ifndef COMPILE_FOR_TRISC

#if __has_include("api/dataflow/dataflow_api.h")
#include "api/dataflow/dataflow_api.h"
#else
#include "dataflow_api.h"
#endif

// ttnn 0.59 cannot create semaphores from Python, so the simulator's host allocates them as a tensor in L1.
#ifdef TILEWHEEL_SEMAPHORES
#define get_semaphore(id) (TILEWHEEL_SEMAPHORES + (id) * L1_ALIGNMENT)
#endif

#elif __has_include("api/compute/common.h")

#include "api/compute/cb_api.h"
#include "api/compute/common.h"
#include "api/compute/compute_kernel_hw_startup.h"
#include "api/compute/matmul.h"
#include "api/compute/pack.h"
#include "api/compute/reconfig_data_format.h"
#include "api/compute/tile_move_copy.h"
#include "api/compute/transpose.h"
#ifdef TRISC_MATH
#include "llk_math_eltwise_unary_sfpu.h"
#endif

#else

#include "compute_kernel_api/eltwise_unary/eltwise_unary.h"
#include "compute_kernel_api/matmul.h"
#include "compute_kernel_api/tile_move_copy.h"
#include "compute_kernel_api/transpose_wh.h"
#ifdef TRISC_MATH
#include "llk_math_eltwise_unary_sfpu.h"

inline void _llk_math_eltwise_sfpu_start_(uint32_t tile) { _llk_math_eltwise_unary_sfpu_start_<DST_SYNC_MODE>(tile); }
inline void _llk_math_eltwise_sfpu_done_() { _llk_math_eltwise_unary_sfpu_done_(); }
#endif

namespace ckernel {

ALWI void compute_kernel_hw_startup(uint32_t in, uint32_t out) { unary_op_init_common(in, out); }
ALWI void copy_init(uint32_t in) { copy_tile_to_dst_init_short(in); }
ALWI void transpose_init(uint32_t in) { transpose_wh_init_short(in); }
ALWI void transpose_tile(uint32_t in, uint32_t page, uint32_t tile) { transpose_wh_tile(in, page, tile); }

enum class SrcOrder { Regular, Reverse };

// Each product sets up both sources again, so only the first one's format matters here.
template <SrcOrder order>
ALWI void compute_kernel_hw_startup(uint32_t left, uint32_t right, uint32_t out) {
    unary_op_init_common(order == SrcOrder::Reverse ? right : left, out);
}

// Here reconfig_data_format() leaves the matrix engine in its first format, which may keep fewer bits.
ALWI void matmul_init(uint32_t left, uint32_t right, uint32_t transpose) {
    MATH((llk_math_hw_configure_disaggregated(right, left)));
    mm_init_short(left, right, transpose);
}

// Only matmul_init() acts on the sixth argument.
ALWI void matmul_tiles(uint32_t left, uint32_t right, uint32_t left_page, uint32_t right_page, uint32_t tile) {
    matmul_tiles(left, right, left_page, right_page, tile, false);
}

ALWI uint32_t read_tile_value(uint32_t buffer, uint32_t page, uint32_t offset) {
    uint32_t value = 0;
#ifdef TRISC_UNPACK
    const auto& queue = get_local_cb_interface(buffer);
    value = reinterpret_cast<volatile uint32_t*>((queue.fifo_rd_ptr + page * queue.fifo_page_size) << 4)[offset];
    mailbox_write(ThreadId::MathThreadId, value);
    mailbox_write(ThreadId::PackThreadId, value);
#else
    value = mailbox_read(ThreadId::UnpackThreadId);
#endif
    return value;
}

}  // namespace ckernel

static void compute_main();
namespace NAMESPACE {
void MAIN { compute_main(); }
}  // namespace NAMESPACE
#define kernel_main compute_main

#endif
#endif
