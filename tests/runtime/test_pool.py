import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import tvm

import tvm_passes
from tests.runtime.support import assert_passes_in_a_fork, assert_runs, classifier, noise
from tests.support import assert_close, function_of, run_main
from tvm_passes.request import Request
from tvm_passes.runtime import pool
from tvm_passes.runtime.threads import thread_count

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
GRAPH, X = classifier(1, 3, 64, 64), noise(1, 3, 64, 64)
CORES = thread_count(None)


@pytest.fixture(scope="module")
def model():
    assert_runs(compiled := tvm_passes.compile(GRAPH), GRAPH, X)
    return compiled


def workers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        # Another thread may be just ending.
        with suppress(FileNotFoundError, ProcessLookupError):
            found += [task] if (task / "comm").read_text() == "tvm-passes\n" else []
    return found


def in_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_all_models_and_callers_share_the_workers_which_then_sleep(model):
    other = tvm_passes.compile(GRAPH, threads=1000)
    for each in (model, other) * 3:
        in_new_thread(lambda each=each: assert_runs(each, GRAPH, X))
    assert len(workers()) == CORES - 1
    deadline = time.monotonic() + 60
    while any("sleeping" not in (task / "status").read_text() for task in workers()):
        assert time.monotonic() < deadline


@pytest.mark.parametrize("cores", [1, 3, 7])
def test_any_number_of_callers_and_workers_gives_the_same_bits(model, cores):
    inputs = [X + i for i in range(4)]
    wanted = [model.run({"x": x}) for x in inputs]

    def test():
        def call(i):
            for got, want in zip(model.run({"x": inputs[i % 4]}), wanted[i % 4], strict=True):
                assert (got == want).all()

        with mock.patch.object(pool, "thread_count", return_value=cores):
            call(0)
            assert len(workers()) == cores - 1
            for callers in 2, 8:
                with ThreadPoolExecutor(callers) as threads:
                    list(threads.map(call, range(200)))
        assert len(workers()) == cores - 1
        assert len(model._workspaces) <= max(cores, before)

    before = len(model._workspaces)
    assert_passes_in_a_fork(test)


def test_calls_past_the_cores_wait_in_order_and_an_interrupt_gives_up_its_place(model):
    def test():
        order, ours, may_end = [], pool.the_pool(), threading.Event()

        def call(name):
            try:
                ours.enter(None)
                order.append(name)
                may_end.wait()
            finally:
                ours.leave()

        threads = [threading.Thread(target=call, args=(name,)) for name in range(4)]
        with mock.patch.object(pool, "thread_count", return_value=1):
            for number, thread in enumerate(threads):
                thread.start()
                while len(order) + len(ours._waiting) <= number:
                    time.sleep(0.001)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                model.run({"x": X})
            assert order == [0]
            may_end.set()
            assert_runs(model, GRAPH, X)
        assert order == [0, 1, 2, 3]

    assert_passes_in_a_fork(test)


def test_a_model_of_one_thread_starts_no_worker_and_has_tiles_for_one():
    def test():
        with mock.patch.object(Request, "_lowered", autospec=True, side_effect=lowered) as spy:
            assert_runs(tvm_passes.compile(GRAPH, threads=1), GRAPH, X)
            tvm_passes.compile(GRAPH, "raspberry-pi-4", threads=3)
        assert [call.args[2].device.cores for call in spy.call_args_list] == [1, 3]
        assert not workers()

    lowered = Request._lowered
    assert_passes_in_a_fork(test)


def test_the_callers_own_pool_and_cpus_are_left_alone(model):
    def add(x):
        return x + x

    def test():
        cpus, x = os.sched_getaffinity(0), noise(512, 512)
        tvm.get_global_func("runtime.config_threadpool")(-3, 2, [str(min(cpus))] * 2)
        own = tvm.compile(function_of(add, x=x), "llvm", relax_pipeline="tvm_passes")
        os.sched_setaffinity(0, cpus)
        assert_runs(model, GRAPH, X)
        assert_close(run_main(own, x), 2 * x)
        assert (tvm.runtime.num_threads(), os.sched_getaffinity(0)) == (2, cpus)

    in_new_thread(test)


def test_workers_follow_the_processs_affinity(model):
    def test():
        assert_runs(model, GRAPH, X)
        os.sched_setaffinity(0, cpus := {max(os.sched_getaffinity(0))})
        assert_runs(model, GRAPH, X)
        assert all(os.sched_getaffinity(int(task.name)) == cpus for task in workers())

    assert_passes_in_a_fork(test)


def test_a_fork_during_calls_and_a_build_leaves_a_child_that_runs_and_builds():
    graph = classifier(1, 3, 8, "width")
    compiled, is_building, library = tvm_passes.compile(graph), threading.Event(), Request.library
    assert_runs(compiled, graph, ready := noise(1, 3, 8, 8))

    def noting(*args):
        is_building.set()
        return library(*args)

    def call_until(done):
        while not done():
            compiled.run({"x": ready})

    def in_child():
        for width in 8, 9, 10:
            assert_runs(compiled, graph, noise(1, 3, 8, width))

    with ThreadPoolExecutor(2) as threads, mock.patch.object(Request, "library", noting):
        building, has_forked = (
            threads.submit(compiled.run, {"x": noise(1, 3, 8, 9)}),
            threading.Event(),
        )
        calling = threads.submit(call_until, has_forked.is_set)
        try:
            assert is_building.wait(60)
            assert_passes_in_a_fork(in_child)
        finally:
            has_forked.set()
        building.result(), calling.result()
