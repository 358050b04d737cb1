"""The import hook adds our names, and otherwise stays out of a program's way."""

import inspect
import sys
import textwrap
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.hosts import patching
from prob_sparse_conformer.hosts.espnet.adapter import adapter as espnet_adapter
from prob_sparse_conformer.hosts.funasr.adapter import adapter as funasr_adapter

PATCHED_MODULES = [*espnet_adapter.patches, *funasr_adapter.patches]
WRAPPED = (
    "espnet2.asr.encoder.conformer_encoder:ConformerEncoder.__init__",
    "espnet2.asr.encoder.hubert_encoder:FairseqHubertPretrainEncoder.__init__",
    "espnet2.asr_transducer.encoder.encoder:Encoder.__init__",
    "espnet2.tasks.abs_task:AbsTask.build_model_from_file",
    "espnet2.asr.espnet_model:ESPnetASRModel.__init__",
    "espnet2.bin.asr_inference:Speech2Text.__init__",
    "espnet2.bin.asr_inference:Speech2Text.__call__",
    "funasr.models.conformer.encoder:ConformerEncoder.__init__",
    "funasr.models.conformer.encoder:ConformerChunkEncoder.__init__",
    "funasr.auto.auto_model:AutoModel.__init__",
    "funasr.auto.auto_model:AutoModel.build_model",
    "funasr.auto.auto_model:download_model",
)


def test_start_up_imports_only_the_hook(python, root):
    code = f"""
        import os, sys
        sys.path.append({str(root / "plugin")!r})
        before = set(sys.modules)
        exec(open({str(root / "plugin/prob_sparse_conformer.pth")!r}).read())
        print(*sorted(set(sys.modules) - before), type(sys.meta_path[0]).__name__)
    """
    package = "prob_sparse_conformer"
    expected = [package, f"{package}.hosts", f"{package}.hosts.hook", "Finder"]
    assert python("-S", "-c", textwrap.dedent(code)).split() == expected


def test_environment_variable_disables_the_hook(python):
    code = "import sys; print(any(type(x).__name__ == 'Finder' for x in sys.meta_path))"
    assert python("-c", code) == "True"
    assert python("-c", code, PROB_SPARSE_HOOK="0") == "False"


def build_transducer_loss(tiny_models):
    from espnet2.tasks.asr import ASRTask

    model, _ = ASRTask.build_model_from_file(tiny_models / "transducer-latest/config.yaml")
    return model.criterion_transducer


def test_transducer_loss_is_importable_only_by_espnet(tiny_models):
    loss = build_transducer_loss(tiny_models)
    assert type(loss).__module__ == "prob_sparse_conformer.hosts.transducer_loss"
    assert find_spec("warprnnt_pytorch") is None
    with pytest.raises(ModuleNotFoundError):
        import warprnnt_pytorch  # noqa: F401


def test_installed_transducer_loss_takes_precedence(tiny_models, tmp_path, monkeypatch):
    (tmp_path / "warprnnt_pytorch.py").write_text("RNNTLoss = lambda **_: 'installed'")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert build_transducer_loss(tiny_models) == "installed"
    finally:
        del sys.modules["warprnnt_pytorch"]


def test_every_patch_applies_to_the_newest_toolkits():
    for name in PATCHED_MODULES:
        import_module(name)
    assert espnet_adapter.patch_errors == funasr_adapter.patch_errors == {}


@pytest.mark.parametrize("location", WRAPPED)
def test_wrapped_function_keeps_its_signature(location):
    wrapper = resolve_name(location)
    wrapper = getattr(wrapper, "__func__", wrapper)
    assert wrapper.__code__.co_filename == patching.__file__
    stock = inspect.unwrap(wrapper)
    assert inspect.getfullargspec(wrapper) == inspect.getfullargspec(stock)
    assert (wrapper.__qualname__, wrapper.__doc__) == (stock.__qualname__, stock.__doc__)


def test_toolkit_imports_when_every_patch_fails(python, tmp_path):
    """Every module that we patch is empty here, and another library's finder has no `find_spec`."""
    for name in PATCHED_MODULES:
        tmp_path.joinpath(*name.split(".")).mkdir(parents=True, exist_ok=True)
    for directory in list(tmp_path.rglob("*")):
        (directory / "__init__.py").touch()
    code = """
        import importlib, sys

        class OldFinder:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.insert(1, OldFinder())
        loaders = {type(importlib.import_module(name).__loader__).__name__ for name in sys.argv[1:]}
        from prob_sparse_conformer.hosts.espnet.adapter import adapter as espnet
        from prob_sparse_conformer.hosts.funasr.adapter import adapter as funasr
        print(*loaders, "espnet2.tasks.asr" in espnet.patch_errors, "funasr" in funasr.patch_errors)
    """
    printed = python("-c", textwrap.dedent(code), *PATCHED_MODULES, PYTHONPATH=str(tmp_path))
    assert printed == "SourceFileLoader True True"


@pytest.mark.parametrize("fault", ["too old", "a patch did not fit"])
@pytest.mark.parametrize(
    ("adapter", "table", "stock_name", "old_version"),
    [
        (espnet_adapter, "espnet2.tasks.asr:encoder_choices.classes", "conformer", "202402"),
        (funasr_adapter, "funasr.register:tables.encoder_classes", "ConformerEncoder", "1.1.18"),
    ],
)
def test_unsupported_version_is_reported_only_to_plugin_users(
    adapter, table, stock_name, old_version, fault, monkeypatch
):
    encoders, (oldest, newest) = resolve_name(table), adapter.tested_versions
    monkeypatch.setattr(adapter, "is_active", False)
    if fault == "too old":
        monkeypatch.setattr(sys.modules[adapter.package], "__version__", old_version)
    else:
        monkeypatch.setitem(adapter.patch_errors, "moved", AttributeError("gone"))

    assert encoders[stock_name](20, 8, num_blocks=1).output_size() == 8
    message = f"supports {adapter.name} {oldest} to {newest}, and cannot run on {adapter.name}"
    with pytest.raises(OptionError, match=message):
        encoders["prob_sparse_conformer"](20)
    with pytest.raises(OptionError, match=message):
        encoders[stock_name](20, selfattention_layer_type="prob_sparse")


@pytest.mark.slow
def test_late_register_adds_the_encoder_and_keeps_stock_behaviour(python):
    code = """
        import inspect, torch
        import prob_sparse_conformer.hosts.espnet.encoder
        from espnet2.tasks import abs_task, asr
        from funasr.auto import auto_model
        from funasr.register import tables

        def observe():
            yield abs_task.load_pretrained_model, auto_model.load_pretrained_model
            for conformer in asr.ConformerEncoder, tables.encoder_classes["ConformerEncoder"]:
                torch.manual_seed(0)
                encoder = conformer(20, 8, num_blocks=1)
                output = encoder(torch.randn(1, 30, 20), torch.tensor([30]))[0]
                yield output.tolist(), list(vars(encoder)), inspect.signature(conformer)

        before, encoders = list(observe()), (asr.encoder_choices.classes, tables.encoder_classes)
        assert not any("prob_sparse_conformer" in registry for registry in encoders)
        prob_sparse_conformer.register()
        patched = asr.ConformerEncoder.__init__
        prob_sparse_conformer.register()
        assert asr.ConformerEncoder.__init__ is patched and list(observe()) == before

        for registry in encoders:
            registry["prob_sparse_conformer"](20, num_blocks=1)
        for module in abs_task, auto_model:
            assert "prob_sparse" in module.load_pretrained_model.__code__.co_filename
        print("passed")
    """
    assert python("-c", textwrap.dedent(code), PROB_SPARSE_HOOK="0").endswith("passed")


@pytest.mark.slow
def test_host_modules_can_be_imported_before_the_toolkits(python):
    code = """
        import prob_sparse_conformer.hosts.espnet.encoder
        import prob_sparse_conformer.hosts.funasr.loading
        from espnet2.tasks.asr import encoder_choices
        from prob_sparse_conformer.hosts.espnet.adapter import adapter
        encoder = encoder_choices.get_class("prob_sparse_conformer")(20, num_blocks=1)
        print(type(encoder).__name__, adapter.patch_errors)
    """
    assert python("-c", textwrap.dedent(code)).endswith("ESPnetConformerEncoder {}")
