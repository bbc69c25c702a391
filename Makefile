PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
DRIVERS := $(abspath $(VENV))/drivers
SOURCES := cli client common pipeline proto server

# The tests start a thousand interpreters, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo chat test check pytest lint bench bench-all docs proto drivers install-drivers gpu-kit gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# The prompt travels in the environment, where quotes and dollar signs mean nothing.
chat: export QUESTION := $(if $(filter command,$(origin PROMPT)),$(value PROMPT))
chat: $(VENV)/.demo examples/smollm2-135m/model.onnx
	@$(BIN)/stageline chat examples/smollm.yaml $${QUESTION:+--prompt "$$QUESTION"}

examples/smollm2-135m/model.onnx: examples/smollm.py | $(VENV)/.demo
	$(BIN)/python $< $(@D)

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

check: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 lint pytest TESTS=--in-process

# Many tests wait for other processes, so it takes three at a time to keep two cores busy.
pytest: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(TESTS)

# mypy finds the package by its folder's name, so it gets a link named `stageline`.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/stageline" && \
	cd "$$links" && "$(abspath $(BIN))/mypy" --config-file stageline/pyproject.toml \
		--cache-dir stageline/.mypy_cache $(addprefix stageline/,$(SOURCES))

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.peers

bench-all: bench
	for name in stages scaling start planner batching memory opencl "replay opencl" "shapes opencl" \
		padding realtime branches generation opencl_decoder transfers distributed faults remote front kserve rest chat rebalance; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

# Rewrites the schema, and the table at the end of a page.
docs: $(VENV)/.dev
	$(BIN)/stageline schema > docs/pipeline.schema.json
	sed -i '/^| Operators | But not |/,$$d' docs/operators.md
	$(BIN)/python -c 'from stageline.pipeline.kernels import support; print(support.table())' >> docs/operators.md

# Generated code refuses an older protobuf than its generator's, so the generator is pinned.
proto:
	@work=$$(mktemp -d) && trap 'rm -r "$$work"' EXIT && $(PYTHON) -m venv "$$work" && \
	"$$work/bin/pip" install --quiet grpcio-tools==1.72.1 && \
	"$$work/bin/python" -m grpc_tools.protoc -Istageline/proto=proto --python_out="$$work" \
		--pyi_out="$$work" --grpc_python_out="$$work" stageline/proto/pipeline.proto \
		stageline/proto/worker.proto && \
	"$$work/bin/python" -m grpc_tools.protoc -Istageline/proto=proto \
		--descriptor_set_out=proto/kserve.desc stageline/proto/kserve.proto && \
	cp "$$work"/stageline/proto/* proto/

# Every operator on two more OpenCL compilers, and the real cuDNN's plans. None needs a GPU.
drivers: $(VENV)/.dev install-drivers $(DRIVERS)/cudnn
	for name in intel rusticl; do OCL_ICD_VENDORS=$$(realpath $(DRIVERS)/$$name.so) \
		$(BIN)/python -m pytest --timeout 900 tests/pipeline/kernels/on_a_driver.py || exit; done
	PYTHONPATH=$(DRIVERS)/cudnn LD_LIBRARY_PATH=$(DRIVERS)/cudnn/nvidia/cudnn/lib:$(DRIVERS)/cudnn/nvidia/cu13/lib \
		$(BIN)/python -m pytest tests/pipeline/kernels/with_real_cudnn.py

# They are not registered with the system, where they would change which device is opencl:0.
install-drivers: $(DRIVERS)/intel.so $(DRIVERS)/rusticl.so

$(DRIVERS)/intel.so: | $(BIN)/python
	$(INSTALL) --quiet --prefix $(DRIVERS)/intel intel-opencl-rt intel-cmplr-lib-rt
	ln -sf intel/lib/libintelocl.so $@

# .ci/run lists the packages that it needs.
$(DRIVERS)/rusticl.so: | $(BIN)/python
	mkdir -p $(DRIVERS)/mesa && cd $(DRIVERS)/mesa && apt-get download -qq mesa-opencl-icd && \
		dpkg-deb --extract mesa-opencl-icd_*.deb . && rm mesa-opencl-icd_*.deb
	ln -sf $(DRIVERS)/mesa/usr/lib/*/libRusticlOpenCL.so.1 $@

$(DRIVERS)/cudnn: | $(BIN)/python
	$(INSTALL) --quiet --target $@ 'nvidia-cudnn-cu13>=9.19,<10' nvidia-cudnn-frontend==1.27.0 \
		'cuda-toolkit[cudart]==13.*'

# For a GPU machine with no network: run `make gpu-kit` first, and copy .gpu-kit with the tree.
gpu-kit:
	$(PYTHON) -m pip install --quiet --upgrade --target .gpu-kit --no-compile \
		--python-version 3.12 --platform manylinux2014_x86_64 --only-binary :all: \
		jinja2 platformdirs prometheus-client pydantic pytest pytest-timeout
	$(PYTHON) -m pip install --quiet --upgrade --target .gpu-kit --no-compile --no-deps \
		--python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--only-binary :all: nvidia-cudnn-frontend==1.27.0 grpcio-health-checking==1.72.1 \
		grpcio-reflection==1.72.1 'tokenizers>=1.0'

gpu:
	@links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/stageline" && \
	export PYTHONPATH="$$links:$(CURDIR)/.gpu-kit" && \
	$(PYTHON) -m pytest -m gpu $(addprefix tests/pipeline/,stages kernels bundle); status=$$?; \
	$(PYTHON) -m benchmarks.replay cuda --rounds 5 && \
	$(PYTHON) -m benchmarks.cuda $(BENCH) && exit $$status

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable '.[opencl,examples]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable '.[bf16,opencl,examples,dev]'
	@touch $@
