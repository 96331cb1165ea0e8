import pytest
import tvm

import tvm_passes


@pytest.mark.parametrize("name", ["PassContext", "Instrument", "patterns"])
def test_relay_says_what_is_installed(name):
    with pytest.raises(tvm_passes.Error, match=f"needs Relay.*{tvm.__version__}.*--no-deps"):
        getattr(tvm_passes.relay, name)()
