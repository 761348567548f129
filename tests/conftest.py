"""Chooses between Triton's interpreter and its compiler, which must be settled before Triton is imported.

A run that names only paths under tests/compiled or tests/gpu compiles. Any other run interprets, and leaves those out.
"""

import os
from pathlib import Path

import pytest

GPU_TESTS = Path(__file__).parent / "gpu"
COMPILED_TESTS = Path(__file__).parent / "compiled"
# `make setup` puts it there. With a path given, nothing asks the hub, even if the file is missing.
os.environ.setdefault("OMNI_TURN_MODEL", str(Path(__file__).parents[1] / ".venv/turn-model/smart-turn-v3.2-cpu.onnx"))


def needs_compiler(path):
    return path.is_relative_to(COMPILED_TESTS) or path.is_relative_to(GPU_TESTS)


def interpreting():
    return os.environ["TRITON_INTERPRET"] == "1"


def pytest_configure(config):
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    compiled = [needs_compiler(path) for path in paths]
    if any(compiled) and not all(compiled):
        raise pytest.UsageError("tests/compiled and tests/gpu need a pytest run of their own")
    os.environ["TRITON_INTERPRET"] = "0" if any(compiled) else "1"
    os.environ["OMNI_CHECK"] = "0"  # the first start's checks have tests of their own
    if interpreting():
        from tests.support import interpreter

        interpreter.install()


def pytest_report_header():
    return "triton: interpreter (run tests/compiled and tests/gpu separately)" if interpreting() else "triton: compiler"


def pytest_ignore_collect(collection_path):
    return (interpreting() and needs_compiler(collection_path)) or None


def pytest_runtest_setup(item):
    import torch

    if item.path.is_relative_to(GPU_TESTS) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def hub_files():
    """A folder with the published checkpoint's config, tokenizer and list of tensors."""
    if not os.environ.get("OMNI_HUB_FILES"):
        pytest.skip("set OMNI_HUB_FILES to a folder with the published config and tokenizer")
    return Path(os.environ["OMNI_HUB_FILES"])


@pytest.fixture(scope="session")
def thinking_files():
    """A folder with the Thinking checkpoint's config, generation config and chat template."""
    if not os.environ.get("OMNI_THINKING_FILES"):
        pytest.skip("set OMNI_THINKING_FILES to a folder with Thinking's published configs and chat template")
    return Path(os.environ["OMNI_THINKING_FILES"])
