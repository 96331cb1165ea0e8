PYTHON ?= python3
BIN := .venv/bin
RELAY := TOPHUB_LOCATION=NONE .venv-relay/bin
TORCH ?= torch==2.13.0
# The slow tests lie together, so without stealing one worker ends minutes before the other.
PYTEST := pytest -q -n 2 --dist worksteal

.PHONY: demo test test-tools test-relax test-cuda test-relay lint wheel-check
.PHONY: bench bench-int8 bench-quantize bench-scaling bench-kernels bench-symbolic bench-folding
.PHONY: bench-relay bench-bundle bench-estimates bench-float16 bench-service bench-hybrids gpu

demo: .venv/installed
	$(BIN)/tvm-passes demo

test: test-tools lint
	$(MAKE) --jobs 2 .venv/installed-peers .venv-relay/installed
	$(MAKE) test-relax test-cuda test-relay

test-tools:
	@tests/set_up.sh

test-relax: test-tools .venv/installed-dev .venv/installed-peers
	$(BIN)/$(PYTEST)

test-cuda: .venv/installed-dev
	$(BIN)/$(PYTEST) tests/cuda

test-relay: test-tools .venv-relay/installed
	$(RELAY)/$(PYTEST) tests/relay

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-peers
	$(BIN)/python benchmarks/models.py $(ARGS)

bench-hybrids: .venv/installed-peers .venv/installed-dev
	$(BIN)/pip install --quiet timm transformers $(TORCH)
	$(BIN)/python benchmarks/models.py --default hybrids $(ARGS)

bench-int8: .venv/installed-peers
	$(BIN)/python benchmarks/int8.py $(ARGS)

bench-quantize: .venv/installed-dev
	$(BIN)/pip install --quiet huggingface_hub safetensors
	$(BIN)/python benchmarks/quantize.py $(ARGS)

bench-float16: .venv/installed-dev
	$(BIN)/pip install --quiet huggingface_hub safetensors
	$(BIN)/python benchmarks/precision.py $(ARGS)

bench-scaling: .venv/installed
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-service: .venv/installed
	$(BIN)/python benchmarks/service.py $(ARGS)

bench-kernels: .venv/installed-peers .venv/installed-dev
	$(BIN)/python benchmarks/kernels.py $(ARGS)

bench-symbolic: .venv/installed .venv-relay/installed
	$(BIN)/python benchmarks/symbolic.py $(ARGS)
	$(RELAY)/python benchmarks/symbolic.py $(ARGS)

bench-folding: .venv/installed
	$(BIN)/python benchmarks/folding.py

gpu: test-cuda
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-relay: .venv/installed .venv-relay/installed
	$(RELAY)/python benchmarks/relay.py --relax-python $(BIN)/python $(ARGS)

bench-bundle: .venv/installed-dev
	$(BIN)/python benchmarks/bundle.py $(ARGS)

# The Relay environment has a recent LLVM.
bench-estimates: .venv/installed .venv-relay/installed
	$(BIN)/python benchmarks/estimates.py --mca .venv-relay/lib/*/site-packages/llvm/bin/llvm-mca

# The wheel, in a clean environment outside the checkout, must run the demo and cross-compile.
wheel-check: .venv/installed-dev
	set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; \
	$(BIN)/python -m build --outdir "$$dir" . > "$$dir/log" || { cat "$$dir/log"; exit 1; }; \
	$(BIN)/python -m venv "$$dir/env"; cd "$$dir"; \
	env/bin/pip install --quiet "$$(echo ./*.whl)[edge]"; env/bin/tvm-passes demo; \
	env/bin/python -c 'import onnx, tvm_passes.compare.net as n; onnx.save(n.resnet((1,)), "net.onnx")'; \
	for out in net.so bundle/; do env/bin/tvm-passes compile net.onnx --target raspberry-pi-4 -o $$out; done; \
	for library in net.so bundle/libnet.so; do readelf -h $$library | grep AArch64; done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable '.[dev,edge,torch]' $(TORCH)
	touch $@

# Without their dependencies, OpenVINO brings no telemetry package and pnnx no PyTorch.
.venv/installed-peers: .venv/installed
	$(BIN)/pip install matplotlib MNN ncnn
	$(BIN)/pip install --no-deps openvino pnnx
	touch $@

.venv-relay/installed: tests/relay/requirements.txt
	$(PYTHON) -m venv .venv-relay
	$(RELAY)/pip install --requirement $<
	$(RELAY)/pip install --no-deps --editable .
	touch $@
