"""What a user has tuned, or given to another code generator, stays theirs."""

from unittest import mock

import pytest
import tvm
from tvm import auto_scheduler, autotvm, meta_schedule, relay

import tvm_passes
from tests.reference import windows
from tests.relay.support import (
    FOR_STOCK_KERNELS,
    HOST,
    batch_norm,
    build,
    calls,
    conv,
    kernels,
    module_of,
    normal,
    run,
)
from tests.support import assert_close

X, FIRST, SECOND = normal(1, 8, 6, 6), normal(16, 8, 3, 3), normal(8, 16, 1, 1)
RELAYS = "nn_contrib_conv2d_NCHWc"


def network():
    y, norm = batch_norm(conv(relay.var("x", shape=X.shape), FIRST), 16)
    y = conv(relay.nn.max_pool2d(relay.nn.relu(y), 2, 2), SECOND)
    want = norm(windows.conv(X.astype(float), FIRST, pads=[1] * 4)).clip(0)
    want = windows.conv(windows.max_pool(want, [2, 2], strides=[2, 2]), SECOND)
    return tvm.IRModule.from_expr(y), want


@pytest.fixture(scope="module")
def records():
    """One for each convolution, as AutoTVM would have written them."""
    tasks = autotvm.task.extract_from_program(network()[0], {}, HOST)
    result = autotvm.MeasureResult([1e-3], 0, 0, 0)
    tasks.sort(key=lambda task: task.args[0][1][1])
    return [(autotvm.MeasureInput(HOST, task, task.config_space.get(1)), result) for task in tasks]


@pytest.mark.parametrize("tuned", [0, 1])
def test_only_the_layer_with_an_autotvm_record_stays(records, tuned):
    module, want = network()
    with autotvm.apply_history_best([records[tuned]]):
        library, report = build(module)
    convs = [name for name in kernels(library) if "conv" in name]
    assert [name.startswith(RELAYS) for name in convs] == [tuned == 0, tuned == 1]
    assert report.warnings == (
        f"convolutions and dense layers (1, the first being 'conv2d_{tuned}') are left to TVM: "
        "they are tuned by AutoTVM records",
    )
    assert report.batch_norms[0].action == "folded"
    assert_close(run(library, x=X)[0], want)


def test_the_graph_tuners_records_are_taken_in_order_so_all_stay(records):
    module, want = network()
    with autotvm.apply_graph_best(records):
        library, report = build(module)
    assert sum(name.startswith(RELAYS) for name in kernels(library)) == 2
    assert "(2, the first" in report.warnings[0]
    assert_close(run(library, x=X)[0], want)


@pytest.mark.parametrize("compile_with", [relay.build, relay.optimize, relay.vm.compile])
def test_the_records_that_tvm_downloads_are_not_the_users(records, compile_with):
    """It rests on the name of a variable of TVM's."""
    best = autotvm.apply_history_best(records)
    public = mock.patch.object(autotvm.tophub, "context", return_value=best)
    with public, tvm_passes.relay.PassContext(opt_level=3) as context:
        compile_with(network()[0], HOST)
    assert context.report.warnings == ()


def test_meta_schedule_is_asked_for_the_same_workloads_as_in_a_stock_build():
    asked = {tvm.transform.PassContext: [], tvm_passes.relay.PassContext: []}
    (module, want), config = network(), {"relay.backend.use_meta_schedule": True}
    for kind, workloads in asked.items():

        def has_record(schedule, workloads=workloads):
            workloads.append(tvm.ir.structural_hash(schedule.mod))
            return True

        database = meta_schedule.database.ScheduleFnDatabase(has_record)
        with database, kind(opt_level=3, config=config | FOR_STOCK_KERNELS) as context:
            library = relay.build(module, HOST)
    stock, ours = asked.values()
    assert ours == stock != []
    assert "MetaSchedule" in context.report.warnings[0]
    (record,) = context.report.batch_norms
    assert (record.action, "MetaSchedule" in record.reason) == ("kept", True)
    assert_close(run(library, x=X)[0], want)


def test_an_auto_scheduled_build_is_left_alone():
    context = tvm_passes.relay.PassContext(3, config={"relay.backend.use_auto_scheduler": True})
    with auto_scheduler.ApplyHistoryBest([]), context:
        module, _ = relay.optimize(network()[0], HOST)
    assert "tvm_passes" not in module.astext(show_meta_data=False)
    assert "AutoScheduler" in context.report.warnings[0]


def test_a_library_that_the_target_names_keeps_its_layers():
    x, w = normal(2, 8), relay.const(normal(8, 8))
    with tvm_passes.relay.PassContext(opt_level=2) as context:
        module, _ = relay.optimize(
            module_of(lambda x: relay.nn.dense(x, w), x=x), "llvm -libs=cblas"
        )
    assert calls(module, "nn.dense") == 1
    assert "the library cblas" in context.report.warnings[0]


def test_a_function_for_another_code_generator_is_not_touched():
    table = [("npu.layer", *rest) for name, *rest in tvm_passes.relay.patterns() if "batch" in name]
    passes = relay.transform
    partition = [
        passes.MergeComposite(table),
        passes.AnnotateTarget("npu"),
        passes.PartitionGraph(),
    ]
    module = tvm.transform.Sequential(partition)(network()[0])
    with tvm_passes.relay.PassContext(opt_level=3) as context:
        module, _ = relay.optimize(module, HOST)
    counts = [calls(module, name) for name in ("nn.conv2d", "nn.batch_norm", "tvm_passes.conv")]
    assert counts == [1, 1, 1]
    assert "marked for the code generator 'npu'" in context.report.warnings[0]
