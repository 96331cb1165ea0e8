"""This build of TVM cannot generate CUDA, so the kernels are only lowered and verified."""

import pytest
import tvm
from tvm import relay

import tvm_passes
from tests.cases.gpu import SPECS
from tests.relay.support import const, module_of, random
from tvm_passes._tvm import tir
from tvm_passes._tvm.nodes import contains
from tvm_passes.kernels.backends import Backend
from tvm_passes.kernels.cuda.gpu import Gpu


def verified(func, threads=1024):
    limits = {"max_threads_per_block": threads, "max_shared_memory_per_block": 48 << 10}
    return tvm.tir.analysis.verify_gpu_code(func, limits | {"max_vector_bytes": 16})


@pytest.mark.parametrize("name", [name for name in SPECS if not name.startswith(("conv", "dense"))])
def test_each_kernel_lowers(name):
    func = tvm.lower(Backend(Gpu()).kernel(SPECS[name]).func)["main"]
    assert verified(func)
    assert not verified(func, threads=4)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_build_for_cuda_lowers_our_kernels(layout):
    lowered = {}

    @tvm.instrument.pass_instrument
    class Stop:
        def run_after_pass(self, module, info):
            if info.name == "LowerTE":
                functions = module.functions.items()
                lowered.update(
                    (k.name_hint, f) for k, f in functions if isinstance(f, tir.PrimFunc)
                )
                raise InterruptedError

    def layers(x):
        y = relay.nn.instance_norm(x, const(random(16)), const(random(16)), layout.index("C"))
        return relay.nn.max_pool2d(relay.nn.relu(y), 2, 2, layout=layout)

    context = tvm_passes.relay.PassContext(opt_level=3, instruments=[Stop()])
    with pytest.raises(InterruptedError), context:
        relay.build(module_of(layers, x=random(2, 16, 16, 16)), tvm_passes.target("jetson-orin"))
    assert sorted(name.partition("tvm_passes_")[2] for name in lowered) == [
        "instance_norm",
        "max_pool",
    ]
    for func in lowered.values():
        assert contains(func.body, tir.AttrStmt, lambda each: each.attr_key == "thread_extent")
        assert verified(func)
