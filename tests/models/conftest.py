import sys
import textwrap

import pytest


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Write a factory around the given `forward`, which starts at line 8. Return its SOURCE."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(forward, returns="torch.randn(5, 4)", arguments="x", module="Net()"):
        file = tmp_path / "net.py"
        file.write_text(
            "import torch\n"
            "class Net(torch.nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__()\n"
            "        self.linear = torch.nn.Linear(4, 3)\n"
            "        self.dropout = torch.nn.Dropout(0.5)\n"
            f"    def forward(self, {arguments}):\n{textwrap.indent(forward, ' ' * 8)}\n"
            f"def make():\n    torch.manual_seed(0)\n    return {module}, {returns}\n"
        )
        return f"{file}:make"

    return write


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "model.onnx"
