"""`PassContext` and `Instrument`. Right results prove little here: stock Relay gives those too."""

from contextlib import nullcontext

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule
from tvm.relay.backend import Executor
from tvm.runtime.executor import AotModule
from tvm.runtime.vm import VirtualMachine

import tvm_passes
from tests.reference import interpreter, windows
from tests.relay.support import HOST, batch_norm, build, calls, constants, kernels, random, run
from tests.support import assert_close, examples

X, W, GAMMA = random(1, 3, 20), random(4, 3, 1), random(4)
PARAMS = {"w": W, "gamma": GAMMA}


def network(length=20):
    """The module, what its folded weights are, and its result. Stock Relay folds no conv1d."""
    y = relay.nn.conv1d(relay.var("x", shape=(1, 3, length)), relay.var("w", shape=W.shape))
    y, norm = batch_norm(y, 4)
    gamma = relay.var("gamma", shape=GAMMA.shape)
    y = relay.nn.instance_norm(relay.nn.relu(y), gamma, gamma)
    y = relay.nn.max_pool1d(relay.nn.relu(y), 3, 2)
    want = interpreter.instance_norm(norm(windows.conv(X, W)).clip(0), GAMMA, GAMMA)
    scale = norm(np.ones((1, 4))) - norm(np.zeros((1, 4)))
    want = windows.max_pool(want.clip(0), [3], strides=[2])
    return tvm.IRModule.from_expr(y), W * scale.reshape(4, 1, 1), want


@tvm.instrument.pass_instrument
class Watcher:
    def __init__(self):
        self.seen = {}

    def run_before_pass(self, module, info):
        self.seen.setdefault(info.name, tvm.IRModule(dict(module.functions)))


@pytest.mark.parametrize("opt_level", [0, 3])
def test_what_enters_simplify_inference_and_what_is_built(opt_level):
    (module, weights, want), watcher = network(), Watcher()
    library, report = build(module, PARAMS, opt_level=opt_level, instruments=[watcher])
    seen = watcher.seen["SimplifyInference"]
    assert calls(seen, "nn.batch_norm") == calls(seen, "nn.instance_norm") == 0
    assert calls(seen, "tvm_passes.instance_norm") == 1
    assert_close(constants(seen)[0], weights)
    assert [(r.action, r.into) for r in report.batch_norms] == [("folded", ("conv1d_0",))]
    names = "conv", "instance_norm", "max_pool", "relayout"
    assert kernels(library) == [f"tvm_passes_{name}" for name in names]
    assert_close(run(library, x=X)[0], want)


@pytest.mark.parametrize(
    ("executor", "config"),
    [
        (Executor("aot"), {}),
        (Executor("aot"), {"tir.usmp.enable": True}),
        (Executor("graph", {"link-params": True}), {}),
    ],
)
def test_executors_that_link_the_weights(executor, config, tmp_path):
    """The AOT executor loses a model's input that is in a tuple, and misaligns weights."""
    module, _, want = network()
    with tvm_passes.relay.PassContext(opt_level=3, config=config):
        library = relay.build(module, HOST, params=PARAMS, executor=executor)
    (conv,) = (info for name, info in library.function_metadata.items() if "passes_conv" in name)
    assert [len(f.params) for f in conv.relay_primfuncs.values()] == [1]
    library.export_library(path := str(tmp_path / "model.so"))
    kind = AotModule if executor.name == "aot" else GraphModule
    running = kind(tvm.runtime.load_module(path)["default"](tvm.cpu()))
    running.set_input(x=X)
    running.run()
    assert_close(running.get_output(0).numpy(), want)


@pytest.mark.parametrize("is_static", [True, False])
def test_the_virtual_machine(is_static):
    module, _, want = network()
    if not is_static:
        x = relay.expand_dims(relay.var("x", shape=(relay.Any(), 3, 20)), 2)
        module = tvm.IRModule.from_expr(relay.nn.max_pool2d(x, (1, 3)))
        want = windows.max_pool(X[:, :, None], [1, 3])
    with tvm_passes.relay.PassContext(opt_level=3) as context:
        executable = relay.vm.compile(module, HOST, params=PARAMS if is_static else None)
    ours = [name for name in executable.primitive_ops if "fused_tvm_passes" in name]
    assert len(ours) == (4 if is_static else 1)
    assert not any("symbolic" in warning for warning in context.report.warnings)
    assert_close(VirtualMachine(executable, tvm.cpu()).run(X).numpy(), want)


def test_the_instrument_in_a_context_of_the_users_own():
    (module, _, want), instrument = network(), tvm_passes.relay.Instrument()
    with tvm.transform.PassContext(opt_level=3, instruments=[Watcher(), instrument]):
        libraries = [relay.build(module, HOST, params=PARAMS) for _ in range(2)]
    assert [record.action for record in instrument.report.batch_norms] == ["folded"]
    for library in libraries:
        assert "tvm_passes_instance_norm" in kernels(library)
        assert_close(run(library, x=X)[0], want)


def test_it_takes_the_arguments_of_tvms_own():
    watcher, config = Watcher(), {"tir.disable_vectorize": True}
    options = {"disabled_pass": ["FoldScaleAxis"], "instruments": [watcher], "config": config}
    with tvm_passes.relay.PassContext(3, **options):
        current = tvm.transform.PassContext.current()
        assert (current.opt_level, dict(current.config)) == (3, config)
        relay.build(network()[0], HOST, params=PARAMS)
    assert "FuseOps" in watcher.seen
    assert "FoldScaleAxis" not in watcher.seen
    with pytest.raises(tvm_passes.Error, match="zero_variance"):
        tvm_passes.relay.PassContext(zero_variance="fix")


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_changed(fails):
    @tvm.instrument.pass_instrument
    class Failing:
        def run_before_pass(self, module, info):
            assert not fails or info.name != "SimplifyInference", "on purpose"

    module = relay.transform.InferType()(network()[0])
    module["main"] = relay.build_module.bind_params_by_name(module["main"], PARAMS)
    before = module.astext()
    expected = pytest.raises(AssertionError, match="on purpose") if fails else nullcontext()
    with expected, tvm_passes.relay.PassContext(opt_level=3, instruments=[Failing()]):
        with HOST:
            assert calls(relay.transform.SimplifyInference()(module), "tvm_passes.instance_norm")
        relay.build(module, HOST)
    assert module.astext() == before
    assert not tvm.transform.PassContext.current().instruments
    with tvm.transform.PassContext(opt_level=3):
        assert not any("tvm_passes" in name for name in kernels(relay.build(module, HOST)))


def test_a_batch_norm_that_we_refuse_builds_as_stock_would():
    """Its variance is negative, but less so than its epsilon is positive."""
    parts = [relay.const(x) for x in (GAMMA, GAMMA, GAMMA, -GAMMA / 4)]
    y = relay.nn.batch_norm(relay.var("x", shape=(3, 4)), *parts, epsilon=1)[0]
    with pytest.warns(UserWarning, match=r"batch_norm_0.*negative"):
        library, report = build(tvm.IRModule.from_expr(y))
    assert [(r.action, "negative" in r.reason) for r in report.batch_norms] == [("kept", True)]
    want = interpreter.batch_norm(W[..., 0].T.astype(float), GAMMA, GAMMA, GAMMA, -GAMMA / 4, 1)
    assert_close(run(library, x=W[..., 0].T.copy())[0], want)


def test_a_module_that_relay_cannot_type_is_our_error():
    y = relay.nn.batch_norm(relay.var("x", shape=(2, 4)), *[relay.const(GAMMA)] * 4, axis=3)[0]
    with pytest.raises(tvm_passes.Error, match=r"batch_norm_0.*axis 3"):
        build(tvm.IRModule.from_expr(y))


def test_the_example_in_the_manual():
    exec("\n".join(examples("python", "docs/relay.md")), names := {})
    assert [record.action for record in names["context"].report.batch_norms] == ["folded"] * 8
    assert "tvm_passes_global_average_pool" in kernels(names["library"])
    assert calls(names["lowered"], "nn.batch_norm") == 0
    main, whole = names["partitioned"]["main"], names["partitioned"].astext(show_meta_data=False)
    assert calls(main, "nn.conv2d") == 0 < whole.count('Compiler="my_npu"')
    assert whole.count('Composite="my_npu.conv_add"') == 3
