/* A saved library's weights, as tensors over its own pages, for `main` on TVM's runtime. */
#include <tvm/ffi/c_api.h>

extern const char tvm_passes_contents[] __attribute__((visibility("hidden")));

/* Each tensor starts with one strong and one weak reference, the table's, and so is never freed. */
#define WEIGHT(offset, code, bits, rank, ...) { \
    {.combined_ref_count = 1 | 1ull << 32, .type_index = kTVMFFITensor}, \
    {(void *)(tvm_passes_contents + offset), {kDLCPU, 0}, rank, {code, bits, 1}, \
     (int64_t[]){__VA_ARGS__}, (int64_t[]){__VA_ARGS__} + rank, 0}},

static struct {
    TVMFFIObject header;
    DLTensor tensor;
} weights[] = {
/* A line for each, which ends with its shape and then its strides. */
#include "weights.inc"
};

int __tvm_ffi_tvm_passes_weight(void *self, const TVMFFIAny *args, int count, TVMFFIAny *result)
{
    TVMFFIObject *tensor = &weights[args[0].v_int64].header;
    __atomic_fetch_add(&tensor->combined_ref_count, 1, __ATOMIC_RELAXED);
    *result = (TVMFFIAny){.type_index = kTVMFFITensor};
    result->v_obj = tensor;
    return 0;
}
