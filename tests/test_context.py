"""`compile` and `save` in a caller's process: its `PassContext`, its Ctrl-C and its full disk."""

import resource
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm

import tvm_passes
from tests.support import check
from tvm_passes.compare.net import Net


def network(batch=1):
    net = Net()
    return net.model(net.op("Softmax", net.conv(net.input(batch, 3, 6, 6, name="x"), 4, 3)))


@tvm.instrument.pass_instrument
class Watcher:
    def __init__(self, on_pass=lambda: None):
        self.events, self.on_pass = [], on_pass

    def enter_pass_ctx(self):
        self.events.append("enter")

    def run_before_pass(self, module, info):
        self.events.append(str(info.name))
        self.on_pass()


def test_the_callers_instruments_see_our_passes_and_are_started_once():
    watcher = Watcher()
    with tvm.transform.PassContext(instruments=[watcher]):
        check(network())
    assert watcher.events.count("enter") == 1
    assert any(name.startswith("tvm_passes.") for name in watcher.events)


def test_a_later_build_has_the_context_of_compile():
    watcher = Watcher()
    with tvm.transform.PassContext(instruments=[watcher]):
        model = tvm_passes.compile(network("n"))
    watcher.events.clear()
    model.run({"x": np.ones((2, 3, 6, 6), "f")})
    assert any(name.startswith("tvm_passes.") for name in watcher.events)


@pytest.mark.parametrize(
    "config", [{"tirx.disable_assert": False}, {"tirx.debug_keep_trivial_loop": True}]
)
def test_the_callers_config_reaches_the_code_generator(config):
    seen, real = [], tvm.tirx.build

    def compile(*args, **kwargs):
        seen.append(dict(tvm.transform.PassContext.current().config))
        return real(*args, **kwargs)

    with tvm.transform.PassContext(config=config), mock.patch("tvm.tirx.build", compile):
        tvm_passes.compile(network())
    assert seen == [{"tirx.disable_assert": True} | config]


@pytest.mark.parametrize("passes", [1, 10, 40, 80])
def test_ctrl_c_inside_a_pass_is_a_keyboard_interrupt(passes):
    watcher = Watcher(
        lambda: len(watcher.events) == passes + 1 and signal.raise_signal(signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), tvm.transform.PassContext(instruments=[watcher]):
            tvm_passes.compile(network())
    finally:
        signal.signal(signal.SIGINT, previous)
    check(network())


def test_a_full_temporary_folder_is_one_error(tmp_path):
    """/dev/full stands in for each file that is written there."""
    model, write = tvm_passes.compile(network()), Path.write_bytes
    (path := tmp_path / "model.so").write_text("earlier")
    with (
        mock.patch.object(Path, "write_bytes", lambda _, data: write(Path("/dev/full"), data)),
        pytest.raises(
            tvm_passes.Error, match=f"temporary folder {tempfile.gettempdir()}: No space"
        ),
    ):
        model.save(path)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "earlier")]


def test_a_limit_on_the_size_of_files_is_one_error(tmp_path):
    model, limits = tvm_passes.compile(network()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(tvm_passes.Error, match="limited to 8,000 bytes"):
            model.save(tmp_path / "model.so")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
