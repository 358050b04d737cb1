from contextlib import redirect_stdout
from dataclasses import replace
from functools import wraps
from io import StringIO
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest
from torch import nn

from prob_sparse_conformer.cli import main
from prob_sparse_conformer.export import graphs


def cache_traces(trace):
    """Memoise `trace` on the encoder's settings and weights. Each call gets its own graph."""
    serialized = {}

    @wraps(trace)
    def get_graph(encoder, ctc, *frames):
        state = nn.ModuleList([encoder, ctc]).state_dict()
        weights = tuple(hash(tensor.numpy().tobytes()) for tensor in state.values())
        key = repr(encoder.config), replace(encoder.options, precision="auto"), frames, weights
        if key not in serialized:
            serialized[key] = ir.to_proto(trace(encoder, ctc, *frames)).SerializeToString()
        return ir.from_proto(onnx.load_from_string(serialized[key]))

    return get_graph


@pytest.fixture(scope="module", autouse=True)
def cached_traces():
    """Tracing is most of an export's time, so a module's fp32 and int8 exports share one trace."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "trace_dynamic_encoder", "trace_static_encoder":
            patch.setattr(graphs, name, cache_traces(getattr(graphs, name)))
        yield


@pytest.fixture(scope="module")
def export_once(tmp_path_factory, cached_traces):
    """Run `export` once for each model and arguments. Returns its `directory` and its `stdout`."""
    results = {}

    def export_model(model, *arguments):
        if (model, arguments) not in results:
            directory = tmp_path_factory.mktemp("onnx")
            with redirect_stdout(StringIO()) as stdout:
                assert main(["export", str(model), str(directory), *map(str, arguments)]) == 0
            result = SimpleNamespace(directory=directory, stdout=stdout.getvalue())
            results[model, arguments] = result
        return results[model, arguments]

    return export_model
